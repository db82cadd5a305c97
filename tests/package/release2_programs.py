"""The user's side of tests/fixtures/release2: the code that made those files. Never change it."""

import numpy as np
import pandas as pd
import torch
from released_programs import FIXTURES
from torch import nn

RELEASE = FIXTURES / "release2"


def orders(rows=120, seed=0):
    """A table with dates, and with a category that is once spelled in another way."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "price": random.uniform(0, 3000, rows).round(2),
            "colour": random.choice(["red", "blue"], rows),
            "day": random.choice(["2020-01-15", "2020-02-15", "2020-03-15"], rows),
        }
    )
    late = (frame["price"] > 1000) & (frame["colour"] == "red")
    frame.loc[7, "colour"] = "Red"
    return frame, pd.Series(np.where(late, "late", "paid"), name="state")


def plain_module():
    layer = nn.Linear(6, 3, bias=False)
    layer.weight.data = torch.eye(3, 6)
    return layer
