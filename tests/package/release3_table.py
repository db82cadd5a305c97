"""The user's side of tests/fixtures/release3/untidy*: the code that made them. Never change it.

The release at commit a2c34bf ran `make`. It warned of this table, and read it all the same.
"""

import numpy as np
import pandas as pd
from released_programs import FIXTURES

from widegauss.cli import recipes, runs

RUN = FIXTURES / "release3" / "untidy"
RECIPE = """prior_bits = 0
data = { name = "table", target = "state" }
model = { width = 8, prior_std = 0.1 }
learned_prior = { epochs = 2 }
certify = { single = true }
"""


def untidy_text(rows, seed):
    """Odd labels and spellings, quantities, doubtful dates, near-unique names and short rows."""
    random = np.random.default_rng(seed)
    month, colour = random.integers(1, 13, rows), random.choice(["red", "Red", "blue"], rows)
    late = np.where(colour == "Red", "Yes", "yes")
    frame = pd.DataFrame(
        {
            "state": np.where(month > 8, "NA", np.where(colour == "blue", "no", late)),
            "day": [f"01/{each:02}/2021" for each in month],
            "colour": colour,
            "weight": [f"{each} kg" for each in random.integers(60, 75, rows)],
            "name": [f"name{each}@example.org" for each in random.integers(300, size=rows)],
            "price": random.uniform(0, 100, rows).round(2),
            "note": random.choice(["p", "q", "", "a,b,c,d\ne,f,g,h,i"], rows),
        }
    )
    return frame.to_csv(index=False, lineterminator="\n").replace(",\n", "\n")


def make():
    data, new, recipe = (RUN.with_name(f"untidy{end}") for end in (".csv", "-new.csv", ".toml"))
    data.write_text(untidy_text(120, 0))
    new.write_text(untidy_text(40, 1).replace(",blue,", ",green,"))
    recipe.write_text(RECIPE)
    runs.train_run(recipes.read_recipe(recipe), data=data, out=RUN)
    runs.predict_run(RUN, new, out=RUN.with_name("untidy-predicted.csv"))
    for unused in (recipe, RUN / "report.html", RUN / "history.png", RUN / "history.json"):
        unused.unlink()
