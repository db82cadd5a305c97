"""A scikit-learn classifier that comes with a certificate."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from torch import Tensor

from widegauss import saving
from widegauss._migrations import old_state
from widegauss._utils import checks
from widegauss.certificates import Certificate
from widegauss.certificates.certify import check_confidence
from widegauss.certificates.kind import declaration
from widegauss.data.examples import Examples
from widegauss.data.split import Split, group_numbers
from widegauss.data.tensors import as_tensor
from widegauss.nn import Network, SingleNet, TableEncoder
from widegauss.sklearn import meta_estimators
from widegauss.tables.columns import learn_columns
from widegauss.tables.prior import learn_table_prior
from widegauss.tables.schema import Schema, check_distinct_classes, default_names, numbered
from widegauss.tables.unknown import UnknownTexts
from widegauss.training import weights
from widegauss.workflows import Certified, LearnedPrior, run_pipeline

_BATCH_ROWS = 1024
_CONTESTED, _NEGLIGIBLE = -1, 1e-18


@torch.no_grad()
def _foregone_winners(net: Network, x: Tensor, votes: int) -> Tensor:
    """The class that wins each row's vote but for a negligible chance, or else `_CONTESTED`.

    With one hidden layer the moments are exact. Cantelli's inequality then bounds the chance that
    a draw misses the leading class, and Chernoff's the chance that half of the draws do.
    """
    if len(net.head.layers) != 2:
        return x.new_full((len(x),), _CONTESTED, dtype=torch.int64)
    means, variances = net(net.place(x), covariance="diagonal")
    highest, leader = means.max(1, keepdim=True)
    deviations = variances.sqrt()
    gaps = (highest - means) / (deviations + deviations.gather(1, leader))  # at any correlation
    misses = (1 / (1 + gaps.square())).scatter(1, leader, 0).sum(1).clamp(max=0.5)
    upset = (4 * misses * (1 - misses)) ** (votes / 2)
    return torch.where(upset < _NEGLIGIBLE, leader[:, 0], _CONTESTED)


def _plain_labels(y: Any) -> Any:
    """Scikit-learn would turn pandas' nullable integers and booleans into floats."""
    if not isinstance(y, pd.Series | pd.DataFrame | pd.Index | pd.api.extensions.ExtensionArray):
        return y
    labels = pd.DataFrame(y)
    if len(missing := labels.index[labels.isna().any(axis=1)]):
        raise ValueError(f"y is missing (NaN) in row {missing[0]}: label that row, or delete it")
    if not any(map(pd.api.types.is_extension_array_dtype, labels.dtypes)):
        return y
    return labels.astype(object).infer_objects().to_numpy().reshape(y.shape)


def _match_by_name(names: list[str], fitted: list[str]) -> bool:
    """The labels 0, 1, 2, ... are only places, unless the other frame has just those too."""
    are_places = any(each == default_names(len(each)) for each in (names, fitted))
    return not are_places or set(names) == set(fitted)


class CertifiedClassifier(ClassifierMixin, BaseEstimator):
    """A WideNet whose encoding and prior are learned on `prior_share` of the rows, and whose error
    is certified on the rest.

    With `rule="single"`, `predict` is one deterministic network, `net_`, which can be exported,
    and `certificate_.bound` covers it; `by_class` adds a bound for each class. With "vote",
    that `bound` covers `predict_stochastic`, and `certificate_.vote_bound` covers `predict`.

    Give it the table as it is, with its text columns and empty cells. It refuses to follow a
    `Pipeline` step that has learned from the same rows, such as a scaler or a selector, and to be
    fitted inside a meta-estimator that may change the rows, such as self-training or boosting. It
    refuses rows that seem to depend on each other, unless `assume_independent` declares otherwise.
    Inside a grid or randomised search it pays for the search's settings. If you try K settings in
    any other way and keep the best, set `prior_choices=K`, and refit the winner.

    The set of classes is taken as known beforehand. `class_weight` and `sample_weight` steer
    training only: the bound is on the plain error, and counts rows of weight 0. `random_state`
    fixes the split, the prior, the training and the vote, but not the certificate's own draws.
    """

    _label_names: tuple[str, ...] = ()  # of a frame whose columns' labels are not text

    def __init__(
        self,
        *,
        width: int | list[int] = 256,
        activation: str = "relu",
        prior_share: float = 0.5,
        prior_std: float = 0.1,
        epochs: int = 30,
        votes: int = 101,
        delta: float = 0.025,
        delta_mc: float = 0.01,
        mc_error: float = 0.002,
        prior_choices: int = 1,
        random_state: Any = 0,
        rule: str = "vote",
        by_class: bool = False,
        class_weight: Any = None,
        assume_independent: bool = False,
        allow_new_categories: bool = False,
    ) -> None:
        self.width = width
        self.activation = activation
        self.prior_share = prior_share
        self.prior_std = prior_std
        self.epochs = epochs
        self.votes = votes
        self.delta = delta
        self.delta_mc = delta_mc
        self.mc_error = mc_error
        self.prior_choices = prior_choices
        self.random_state = random_state
        self.rule = rule
        self.by_class = by_class
        self.class_weight = class_weight
        self.assume_independent = assume_independent
        self.allow_new_categories = allow_new_categories

    def __getstate__(self) -> dict[str, Any]:
        """The network and the certificate go in the formats of their files."""
        state = dict(super().__getstate__())
        if "net_" in state:
            state["net_"] = saving.to_state(self.net_)
            state["certificate_"] = self.certificate_.to_json()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = old_state.of_estimator(state)
        if isinstance(state.get("net_"), dict):  # older pickles hold the objects themselves
            state["net_"] = saving.from_state(state["net_"])
            state["certificate_"] = Certificate.from_json(state["certificate_"], "certificate_")
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """`groups` names each row's group, such as its patient, and needs `rule="single"`.

        Whole groups then go to the prior, and the bound is for a random row of a new group.
        """
        fitted = object.__new__(type(self))  # a copy, so that a failure changes nothing
        fitted.__dict__ = dict(vars(self))
        fitted._fit(X, y, sample_weight, groups)
        self.__dict__ = fitted.__dict__
        return self

    def _check_settings(self) -> None:
        if checks.choice("rule", self.rule, ("vote", "single")) == "vote" and self.by_class:
            raise ValueError('by_class needs rule="single"')
        checks.size("votes", self.votes, "draws")
        checks.probability("prior_share", self.prior_share)
        checks.probability("mc_error", self.mc_error)
        checks.integer("prior_choices", self.prior_choices)
        check_confidence(self.delta, self.delta_mc, "monte_carlo")

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        self._check_settings()
        meta_estimators.refuse_learned_steps()
        declared_independent = declaration("assume_independent", self.assume_independent)
        meta_estimators.refuse_unsafe_callers(
            CertifiedClassifier, assume_independent=declared_independent
        )
        if groups is not None and self.rule != "single":
            raise ValueError('groups needs rule="single"')
        target = str(getattr(y, "name", None) or "label")
        declared = isinstance(getattr(y, "dtype", None), pd.CategoricalDtype)
        y = validate_data(self, y=_plain_labels(y))
        frame = self._frame(X, reset=True)
        check_consistent_length(frame, y)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y holds one class only, but a classifier needs two or more")
        sample_weight = weights.of_rows(sample_weight, len(labels))
        self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))

        numbers = None if groups is None else group_numbers(groups, len(labels))
        split = Split(self.prior_share, self.seed_, numbers)
        seen = frame.iloc[split.rows(len(labels))[0].numpy()]
        columns = learn_columns(seen, groups=split.prior_groups())
        schema = Schema(columns, target, [str(label) for label in self.classes_])
        if not declared:
            check_distinct_classes(pd.Series(y, frame.index, name=target))
        codes = schema.code(frame)
        examples = Examples.of_table(codes, labels, schema.with_all_texts(frame, codes))
        result = self._run(schema, examples, split, sample_weight)
        self.net_: Any = result.net if result.single is None else result.single
        self.certificate_ = result.certificate

    def _run(self, schema: Schema, examples: Examples, split: Split, weight: Any) -> Certified:
        shared = {"seed": self.seed_, "class_weight": self._class_weight(), "progress": False}
        model = {"width": self.width, "activation": self.activation, "prior_std": self.prior_std}
        model["seed"] = self.seed_
        options = {"model": model, "epochs": self.epochs, "groups": split.prior_groups(), **shared}
        learn = partial(learn_table_prior, schema.spec(), **options)
        prior = LearnedPrior(split, learn, weight, [column.name for column in schema.columns])
        certifying = {
            "prior_choices": max(self.prior_choices, meta_estimators.settings_searched()),
            "class_names": schema.classes,
            "assume_independent": self.assume_independent,
        }
        if self.rule == "single":
            certifying |= {"delta": self.delta + self.delta_mc, "by_class": self.by_class}
            return run_pipeline(prior, examples, None, certifying, single=True)
        certifying |= {"delta": self.delta, "delta_mc": self.delta_mc, "mc_error": self.mc_error}
        posterior = {
            "epochs": -(-checks.size("epochs", self.epochs, "epochs", 0) // 3),
            "batch_size": min(250, max(32, len(examples) // 80)),
            "delta": self.delta,
            "sample_weight": weight,
            **shared,
        }
        return run_pipeline(prior, examples, posterior, certifying)

    def _class_weight(self) -> Any:
        """With the classes' numbers in place of their labels."""
        if not isinstance(self.class_weight, Mapping):
            return self.class_weight
        numbers = {label: number for number, label in enumerate(self.classes_.tolist())}
        for label in self.class_weight:
            if label not in numbers:
                raise ValueError(f"class_weight names {label!r}, but the classes are {[*numbers]}")
        return {numbers[label]: weight for label, weight in self.class_weight.items()}

    def _frame(self, X: Any, *, reset: bool) -> pd.DataFrame:
        """Under the names that the columns had in `fit`, or x0, x1, ... if they had none.

        A label that is not text gets an x in front, so the column 2020 is x2020.
        """
        if reset:
            self._label_names = ()
        if not isinstance(X, pd.DataFrame) or 0 in X.shape:
            X = validate_data(
                self,
                np.array(X, object) if isinstance(X, list) else X,
                reset=reset,
                dtype=None,
                ensure_all_finite=False,
                ensure_min_samples=2 if reset else 1,
            )
            return numbered(X, getattr(self, "feature_names_in_", self._label_names or None))
        named = all(isinstance(name, str) for name in X.columns)
        if not reset and named and hasattr(self, "feature_names_in_"):
            return X  # whose columns are found by name
        own = [f"x{label}" for label in X.columns]
        if reset and not named:
            self._label_names = tuple(own)
        elif self._label_names and _match_by_name(own, list(self._label_names)):
            return X.set_axis(own, axis=1)
        validate_data(self, X, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", self._label_names or default_names(len(own)))
        return X.set_axis(names, axis=1)

    def encode(self, X: Any) -> np.ndarray:
        """The float64 rows that `net_` takes: numbers, days, codes for text, NaN where empty."""
        check_is_fitted(self)
        if not isinstance(self.net_.scaler, TableEncoder):
            # The first release's estimators take numbers as they are.
            return np.asarray(validate_data(self, X, dtype=np.float64, reset=False))
        schema = Schema.from_spec(self.net_.scaler.schema)
        frame, unknown = self._frame(X, reset=False), UnknownTexts(schema)
        unknown.add(frame, codes := schema.code(frame))
        unknown.check(["new-categories"] if self.allow_new_categories else [])
        return codes

    def _inputs(self, X: Any) -> Tensor:
        return as_tensor("X", self.encode(X))

    @torch.no_grad()
    def _shares(self, x: Tensor) -> Tensor:
        if isinstance(self.net_, SingleNet):
            return torch.cat([self.net_(rows) for rows in x.split(_BATCH_ROWS)]).softmax(1)
        keys = Examples.of_table(x, x.new_zeros(len(x), dtype=torch.int64)).keys()[:, 0]
        return self.net_.votes(x, draws=self.votes, seed=keys ^ self.seed_)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The single network's softmax, or the share of `votes` real draws that pick each class.

        A row's draws are keyed by its content, so it gets the same answer in any batch.
        """
        return self._shares(self._inputs(X)).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The single network's class, or the plurality vote. Either is repeatable."""
        x = self._inputs(X)
        if isinstance(self.net_, SingleNet):
            return np.asarray(self.classes_[self.net_.predict(x).numpy()])
        winners = torch.cat(
            [_foregone_winners(self.net_, rows, self.votes) for rows in x.split(_BATCH_ROWS)]
        )
        if (contested := winners == _CONTESTED).any():
            winners[contested] = self._shares(x[contested]).argmax(1)
        return np.asarray(self.classes_[winners.numpy()])

    def predict_stochastic(self, X: Any, *, random_state: Any = None) -> np.ndarray:
        """One fresh draw of the network for each row. `certificate_.bound` covers it.

        A single network has nothing to draw, and gives what `predict` does.
        """
        check_is_fitted(self)
        if isinstance(self.net_, SingleNet):
            return self.predict(X)
        x, seed = self._inputs(X), int(check_random_state(random_state).randint(2**31 - 1))
        return np.asarray(self.classes_[self.net_.predict(x, seed=seed).numpy()])
