"""The modules that pickles of format 3 name. Only unpickling imports this."""

import sys

from widegauss import conversion, features, sklearn, tables
from widegauss.conversion import check, layers, stochastic, tail
from widegauss.nn import table

sys.modules.update(
    {
        "widegauss.apps.conversion": conversion,
        "widegauss.apps.conversion.check": check,
        "widegauss.apps.conversion.layers": layers,
        "widegauss.apps.conversion.stochastic": stochastic,
        "widegauss.apps.conversion.tail": tail,
        "widegauss.apps.features": features,
        "widegauss.apps.features.feature_map": features,
        "widegauss.apps.features.images": features,
        "widegauss.apps.features.step": features,
        "widegauss.apps.sklearn": sklearn,
        "widegauss.apps.tables": tables,
        "widegauss.apps.tables.encoder": table,
    }
)
