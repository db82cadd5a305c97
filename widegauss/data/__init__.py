"""Labelled examples, their random split, and which of them a prior saw."""

from typing import TYPE_CHECKING

from widegauss._utils.lazy import lazy_names

__all__ = ["DATA_SETS", "Data", "load_data"]

if TYPE_CHECKING:
    from widegauss.apps.readers.sources import DATA_SETS, Data, load_data
else:
    __getattr__, __dir__ = lazy_names(__name__, {"apps.readers.sources": " ".join(__all__)})
