"""Our bounds on real tables, beside hold-out bounds for two other models.

    python -m bench.tabular FOLDER [--splits 3] [--table NAME TARGET ...]

FOLDER holds NAME.csv or NAME.csv.gz for each table. Every model has its defaults, learns from the
same half of the rows, and is certified on the other half at the same confidence.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path

import pandas as pd
from scipy.stats import beta
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import widegauss as wg
from widegauss.bench.machine import write_json
from widegauss.data.split import random_split
from widegauss.sklearn import CertifiedClassifier

# The UCI tables, under the names that the R packages mlbench and kernlab give their targets.
TARGETS = {
    "spam": "type",
    "satellite": "classes",
    "house-votes": "Class",
    "vehicle": "Class",
    "caravan": "CARAVAN",
}
# Its rows are overlapping windows, so its figures compare the models but certify none.
DEPENDENT = {"satellite"}


def read_table(folder: Path, name: str, target: str) -> tuple[pd.DataFrame, pd.Series]:
    if not (paths := sorted(folder.glob(f"{name}.csv*"))):
        raise SystemExit(f"{folder} has no {name}.csv")
    X = pd.read_csv(paths[0])
    return X, X.pop(target)


def logistic_regression() -> Pipeline:
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
        remainder=make_pipeline(SimpleImputer(), StandardScaler()),
    )
    return make_pipeline(encoder, LogisticRegression(max_iter=2000))


def clopper_pearson(errors: int, rows: int, confidence: float) -> float:
    return float(beta.ppf(confidence, errors + 1, rows - errors)) if errors < rows else 1.0


def one_split(X: pd.DataFrame, y: pd.Series, split: int, dependent: bool) -> dict[str, float]:
    settings = {"random_state": split, "assume_independent": dependent}
    started = time.process_time()
    single = CertifiedClassifier(rule="single", **settings).fit(X, y)
    results = {"seconds": time.process_time() - started, "single": single.certificate_.bound}
    results["stochastic"] = CertifiedClassifier(**settings).fit(X, y).certificate_.bound

    seen, counted = (rows.numpy() for rows in random_split(len(y), 0.5, single.seed_))
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number").columns, "category"))
    rivals = {
        "trees": HistGradientBoostingClassifier(random_state=split),
        "logistic": logistic_regression(),
    }
    for name, rival in rivals.items():
        predicted = rival.fit(X.iloc[seen], y.iloc[seen]).predict(X.iloc[counted])
        errors = int((predicted != y.iloc[counted]).sum())
        results[name] = clopper_pearson(errors, len(counted), single.certificate_.confidence)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--table", nargs=2, action="append", metavar=("NAME", "TARGET"))
    parser.add_argument("--out", type=Path, default=Path("runs/tabular.json"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", wg.RedrawWarning)

    tables = {}
    for name, target in options.table or TARGETS.items():
        X, y = read_table(options.folder, name, target)
        splits = [one_split(X, y, split, name in DEPENDENT) for split in range(options.splits)]
        means = {key: statistics.geometric_mean(row[key] for row in splits) for key in splits[0]}
        tables[name] = {"rows": len(y), **means, "splits": splits}
        print(name, *(f"{key} {value:.4f}" for key, value in means.items()), sep="  ", flush=True)
    ratios = {
        model: statistics.geometric_mean(row[model] / row["trees"] for row in tables.values())
        for model in ("single", "stochastic", "logistic")
    }
    print("over the trees' bound:", *(f"{key} {value:.3f}" for key, value in ratios.items()))
    write_json(options.out, {"tables": tables, "over_trees": ratios})


if __name__ == "__main__":
    main()
