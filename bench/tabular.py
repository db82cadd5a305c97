"""CertifiedClassifier's defaults on scikit-learn's data sets: python -m bench.tabular."""

from pathlib import Path

from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import train_test_split

import widegauss as wg
from bench.timing import write_json
from widegauss.sklearn import CertifiedClassifier


def main() -> None:
    results = {}
    for name, load in (("breast cancer", load_breast_cancer), ("digits", load_digits)):
        X, X_test, y, y_test = train_test_split(
            *load(return_X_y=True), test_size=0.2, random_state=0
        )
        model = CertifiedClassifier().fit(X, y)
        results[name] = {
            "rows": len(X),
            "bound": model.certificate_.bound,
            "stochastic_test_error": wg.evaluate(model.net_, X_test, y_test),
            "vote_bound": model.certificate_.vote_bound,
            "vote_test_error": 1 - model.score(X_test, y_test),
        }
        print(name, results[name])
    write_json(Path(__file__).parent / "results" / "tabular.json", results)


if __name__ == "__main__":
    main()
