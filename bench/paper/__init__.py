"""The experiments of Clerico, Deligiannidis and Doucet (2023), one command each."""

from pathlib import Path

RESULTS = Path(__file__).parents[1] / "results"
IMAGES = Path(__file__).parents[2] / "docs" / "images"
