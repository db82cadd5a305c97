"""A small table with text, empty cells and string labels."""

import numpy as np
import pandas as pd


def loans(rows=600, seed=0):
    """A loan is late if its size is large for its region. One label in 30 is flipped."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": random.lognormal(8, 1, rows).round(2),
            "region": random.choice(["north", "south", "east"], rows),
            "age": random.integers(18, 80, rows).astype(float),
            "member": random.random(rows) < 0.5,
            "id": [f"loan {seed}-{row}" for row in range(rows)],
        }
    )
    limit = frame["region"].map({"north": 1500, "south": 4000, "east": 9000})
    late = (frame["size"] > limit) ^ (random.random(rows) < 1 / 30)
    frame.loc[random.random(rows) < 0.1, "age"] = np.nan
    return frame.assign(state=np.where(late, "late", "paid"))
