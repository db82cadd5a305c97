"""Fixed feature maps, which look at one example at a time and learn nothing from data.

A map of this kind is part of the prior, so a certificate may still count every example. Saved
models name their steps and settings: the formula of an existing step must never change.
"""

from .contrast import Sharpen, SharpenChannels
from .deskew import Deskew
from .feature_map import FeatureMap
from .frequencies import LowFrequencies
from .gradients import OrientedGradients
from .scaling import Affine, Normalize, Power
from .step import Step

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
