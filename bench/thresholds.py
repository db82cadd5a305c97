"""The recall of `certify_threshold` beside MAPIE's, at the same level and confidence.

    python -m bench.thresholds FOLDER [--splits 8] [--table NAME TARGET ...]

FOLDER is as for bench.tabular. Boosted trees learn from a third of the rows, both libraries pick a
threshold on the next third, and the last third measures it. The rarest class is flagged. A library
that finds no threshold has the recall 0.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from mapie.risk_control import BinaryClassificationController
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import nn

import widegauss as wg
from bench.tabular import TARGETS, read_table
from widegauss.bench.machine import write_json

DELTA = 0.035
# Our rate and its level, with MAPIE's name and level for it.
CAPS = [
    ("false_positive", 0.02, "fpr", 0.02),
    ("false_positive", 0.1, "fpr", 0.1),
    ("false_discovery", 0.05, "precision", 0.95),
    ("false_discovery", 0.2, "precision", 0.8),
]


def by_widegauss(scores: np.ndarray, y: np.ndarray, new: np.ndarray, *cap: object) -> np.ndarray:
    rate, level = cap
    try:  # the scores stand for the rows, so the audit has nothing to judge
        rule = wg.certify_threshold(
            nn.Identity(), scores, y, rate, at_most=level, delta=DELTA, assume_independent=True
        )
    except ValueError as error:
        if "no threshold" not in str(error):
            raise
        return np.zeros(len(new))
    return rule.net(new).numpy()


def by_mapie(scores: np.ndarray, y: np.ndarray, new: np.ndarray, *cap: object) -> np.ndarray:
    def probabilities(scores: np.ndarray) -> np.ndarray:
        return torch.from_numpy(np.hstack([-scores, scores])).sigmoid().numpy()

    controller = BinaryClassificationController(probabilities, *cap, confidence_level=1 - DELTA)
    found = controller.calibrate(scores, y).best_predict_param is not None
    return controller.predict(new) if found else np.zeros(len(new))


def recalls(X: pd.DataFrame, y: np.ndarray, split: int) -> Iterator[tuple[float, float]]:
    """Ours and MAPIE's, for each cap."""
    train, held_out, test = np.array_split(np.random.default_rng(split).permutation(len(y)), 3)
    trees = HistGradientBoostingClassifier(random_state=split).fit(X.iloc[train], y[train])
    scores, new = (trees.decision_function(X.iloc[rows])[:, None] for rows in (held_out, test))
    for cap in CAPS:
        ours = by_widegauss(scores, y[held_out], new, *cap[:2])
        theirs = by_mapie(scores, y[held_out], new, *cap[2:])
        yield ours[y[test] == 1].mean(), theirs[y[test] == 1].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=8)
    parser.add_argument("--table", nargs=2, action="append", metavar=("NAME", "TARGET"))
    parser.add_argument("--out", type=Path, default=Path("runs/thresholds.json"))
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore", UserWarning)  # of no threshold, and of repeated rows
    for name, target in options.table or TARGETS.items():
        X, labels = read_table(options.folder, name, target)
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number").columns, "category"))
        y = (labels == labels.value_counts().idxmin()).to_numpy(np.int64)
        means = np.mean([list(recalls(X, y, split)) for split in range(options.splits)], axis=0)
        for (rate, level, *_), (ours, theirs) in zip(CAPS, means, strict=True):
            print(f"{name}, {rate} at most {level}: recall {ours:.3f}, MAPIE's {theirs:.3f}")
            rows.append(
                {"table": name, "rate": rate, "level": level, "ours": ours, "mapie": theirs}
            )
    write_json(options.out, {"delta": DELTA, "splits": options.splits, "recalls": rows})


if __name__ == "__main__":
    main()
