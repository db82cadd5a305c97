"""Benchmarks. Run them from the repository root: `python -m bench.targets`."""

import os

# The fused ops ask Linux for 2 MiB pages. With this torch does too, so no rival pays for more page
# faults. Torch reads it once, so it is set before torch is imported.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
