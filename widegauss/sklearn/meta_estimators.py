"""What the scikit-learn objects that are fitting an estimator have done with its rows.

Scikit-learn tells an estimator nothing of its `Pipeline` or its search, so they are found on the
call stack.
"""

import inspect
import math
import pickle
from collections.abc import Iterator
from typing import Any

from sklearn.base import BaseEstimator, clone
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import ParameterGrid
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils import get_tags

_SHAPE_ATTRIBUTES = ("n_features_in_", "feature_names_in_")
# These hand on the rows and their labels as they are, or a part that ignores every prediction.
_SAFE = (
    "Pipeline", "FeatureUnion", "ColumnTransformer", "GridSearchCV", "RandomizedSearchCV",
    "HalvingGridSearchCV", "HalvingRandomSearchCV", "OneVsRestClassifier", "OneVsOneClassifier",
    "OutputCodeClassifier", "MultiOutputClassifier", "VotingClassifier", "CalibratedClassifierCV",
    "FixedThresholdClassifier", "TunedThresholdClassifierCV", "SequentialFeatureSelector",
)  # fmt: skip


def _callers() -> Iterator[tuple[str, Any]]:
    """The name and the object of each estimator's method that is running, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, BaseEstimator):
                yield frame.f_code.co_name, owner
        frame = frame.f_back


def _is_unchanged(value: Any, unfitted: Any) -> bool:
    try:
        return value is unfitted or pickle.dumps(value) == pickle.dumps(unfitted)
    except Exception:  # what cannot be pickled cannot be compared
        return False


def _has_learned(step: Any) -> bool:
    """Whether fitting left more in it than the number and the names of the columns."""
    if step is None or isinstance(step, str | FrozenEstimator) or type(step) is PolynomialFeatures:
        return False
    if isinstance(step, Pipeline):
        return any(_has_learned(part) for _, part in step.steps)
    if isinstance(step, FeatureUnion):
        return any(_has_learned(part) for _, part in step.transformer_list)
    if isinstance(step, ColumnTransformer):
        return any(_has_learned(part) for _, part, _ in step.transformers_)
    if isinstance(step, BaseEstimator) and not get_tags(step).requires_fit:
        return False
    unfitted = vars(clone(step)) if hasattr(step, "get_params") else {}
    return any(
        name not in unfitted or not _is_unchanged(value, unfitted[name])
        for name, value in vars(step).items()
        if name not in _SHAPE_ATTRIBUTES
    )


def refuse_learned_steps() -> None:
    """Raises if this is the last step of a `Pipeline`, and an earlier one learned from the rows."""
    pipelines = [(name, owner) for name, owner in _callers() if isinstance(owner, Pipeline)]
    # Inside a transformer, such as a selector, an estimator's certificate is not the pipeline's.
    fitting_transformers = [owner for name, owner in pipelines if name == "_fit"]
    for method, pipeline in pipelines:
        if not method.startswith("fit") or any(pipeline is each for each in fitting_transformers):
            continue
        for name, step in pipeline.steps[:-1]:
            if _has_learned(step):
                raise ValueError(
                    f"the pipeline's step {name!r} has learned from the rows that are to be "
                    "certified, which makes the bound false. Leave it out, since "
                    "CertifiedClassifier scales, encodes and fills in columns itself; or fit it on "
                    "other rows, and wrap it in sklearn.frozen.FrozenEstimator"
                )


def refuse_unsafe_callers(own_class: type, *, assume_independent: bool) -> None:
    """Raises under any meta-estimator but the safe ones. Its author may vouch for their own."""
    for _, owner in _callers():
        name, built_in = type(owner).__name__, type(owner).__module__.startswith("sklearn.")
        if isinstance(owner, own_class) or (name in _SAFE if built_in else assume_independent):
            continue
        vouch = "" if built_in else ". If it does none of that, pass assume_independent=True"
        raise ValueError(
            f"CertifiedClassifier cannot be fitted inside {name}, which may resample, weight, "
            "label or extend the rows by what it has learned, and so make the bound false. Fit it "
            f"on the rows themselves, or inside one of: {', '.join(_SAFE)}{vouch}"
        )


def _candidates(search: Any) -> int:
    if hasattr(search, "param_grid"):
        return len(ParameterGrid(search.param_grid))
    if hasattr(search, "n_iter"):
        return int(search.n_iter)
    return int(max(getattr(search, "n_candidates_", None) or [1]))  # successive halving


def settings_searched() -> int:
    """How many settings the searches that are fitting this estimator choose from."""
    searches = {
        id(owner): owner
        for method, owner in _callers()
        if method == "fit"
        and (hasattr(owner, "param_grid") or hasattr(owner, "param_distributions"))
    }
    return math.prod(map(_candidates, searches.values()))
