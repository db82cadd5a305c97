"""The modules that pickles of format 2 name for a conversion. Only unpickling imports this."""

import sys

from widegauss.conversion import check, layers, stochastic, tail

Twins = layers.LayerConverter
sys.modules.update(
    {
        "widegauss.nn.conversion.check": check,
        "widegauss.nn.conversion.stochastic": stochastic,
        "widegauss.nn.conversion.tail": tail,
        "widegauss.nn.conversion.twins": sys.modules[__name__],
    }
)
