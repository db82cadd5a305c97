"""Data sets for recipes."""

from widegauss.data.sources import DATA_SETS, Data, load_data

__all__ = ["DATA_SETS", "Data", "load_data"]
