"""Fixed feature maps, which look at one example at a time and learn nothing from data.

A map of this kind is part of the prior, so a certificate may still count every example. Saved
models name their steps and settings: the formula of an existing step must never change.
"""

from widegauss.apps.features.feature_map import FeatureMap
from widegauss.apps.features.images import (
    Deskew,
    LowFrequencies,
    OrientedGradients,
    Sharpen,
    SharpenChannels,
)
from widegauss.apps.features.step import Affine, Normalize, Power, Step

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
