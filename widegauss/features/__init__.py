"""Fixed feature maps, which look at one example at a time and learn nothing from data.

A map of this kind is part of the prior, so a certificate may still count every example. Saved
models name their steps and settings: the formula of an existing step must never change.
"""

from widegauss.features.contrast import Sharpen, SharpenChannels
from widegauss.features.deskew import Deskew
from widegauss.features.feature_map import FeatureMap
from widegauss.features.frequencies import LowFrequencies
from widegauss.features.gradients import OrientedGradients
from widegauss.features.scaling import Affine, Normalize, Power
from widegauss.features.step import Step

__all__ = [
    "Affine",
    "Deskew",
    "FeatureMap",
    "LowFrequencies",
    "Normalize",
    "OrientedGradients",
    "Power",
    "Sharpen",
    "SharpenChannels",
    "Step",
]
