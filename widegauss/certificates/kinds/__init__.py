"""One file for each theorem: how it is measured, worked out, worded and verified."""

# Importing a module registers its kind.
from widegauss.certificates.kinds import (  # noqa: F401
    berry_esseen,
    draw,
    grouped,
    held_out,
    monte_carlo,
    threshold,
)
