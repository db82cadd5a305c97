"""The estimator inside scikit-learn's pipelines and searches."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    Normalizer,
    PolynomialFeatures,
    StandardScaler,
)
from sklearn.semi_supervised import SelfTrainingClassifier

from widegauss.sklearn import CertifiedClassifier

pytestmark = pytest.mark.filterwarnings("ignore::widegauss.RedrawWarning")
X, OTHER = np.random.default_rng(0).normal(size=(2, 60, 3))
Y = X[:, 0] > 0


def model(**settings):
    return CertifiedClassifier(width=4, epochs=0, rule="single", **settings)


class Shift(TransformerMixin, BaseEstimator):
    def __init__(self, learns=False):
        self.learns = learns
        self.by = np.zeros(3)

    def fit(self, X, y=None):
        if self.learns:
            self.by += X.mean(0)
        return self

    def transform(self, X):
        return X - self.by


@pytest.mark.parametrize(
    "step",
    [
        SelectKBest(k=2),
        StandardScaler(),
        Shift(learns=True),
        make_pipeline(Normalizer(), PCA(2)),
        make_union(Normalizer(), PCA(2)),
        make_column_transformer(("passthrough", [0]), remainder=StandardScaler()),
    ],
)
def test_a_step_that_learned_from_the_rows_is_refused(step):
    with pytest.raises(ValueError, match=r"has learned from the rows.*FrozenEstimator"):
        make_pipeline(step, model(assume_independent=True)).fit(X, Y)


@pytest.mark.parametrize(
    "last", [make_pipeline(Normalizer(), model()), OneVsRestClassifier(model())]
)
def test_it_is_refused_at_any_depth(last):
    with pytest.raises(ValueError, match="step 'standardscaler'"):
        make_pipeline(StandardScaler(), last).fit(X, Y)


@pytest.mark.parametrize(
    "step",
    [
        "passthrough",
        Normalizer(),
        FunctionTransformer(lambda x: 2 * x),
        PolynomialFeatures(),
        Shift(),
        FrozenEstimator(StandardScaler().fit(OTHER)),
        make_column_transformer((Normalizer(), [0, 1]), remainder="passthrough"),
    ],
)
def test_stateless_and_frozen_steps_pass(step):
    assert make_pipeline(step, model()).fit(X, Y)[-1].certificate_.examples == 30


@pytest.mark.parametrize(
    ("search", "paid"),
    [
        (GridSearchCV(model(), {"width": [4, 8, 12]}, cv=2), 3),
        (GridSearchCV(model(prior_choices=5), {"width": [4, 8]}, cv=2), 5),
        (RandomizedSearchCV(model(), {"width": [4, 8, 12]}, n_iter=2, cv=2, random_state=0), 2),
    ],
)
def test_the_winner_of_a_search_pays_for_it(search, paid):
    assert search.fit(X, Y).best_estimator_.certificate_.prior_choices == paid


@pytest.mark.parametrize(
    "wrap",
    [
        SelfTrainingClassifier,
        AdaBoostClassifier,
        BaggingClassifier,
        lambda last: StackingClassifier([("first", GaussianNB())], last),
    ],
)
def test_a_meta_estimator_that_may_change_the_rows_is_refused_by_name(wrap):
    outer = wrap(make_pipeline(model()) if wrap is SelfTrainingClassifier else model())
    with pytest.raises(ValueError, match=f"inside {type(outer).__name__}, .* Pipeline"):
        outer.fit(X, np.where(np.arange(60) < 5, -1, Y))


def test_safe_meta_estimators_pass_one_inside_another():
    inner = CalibratedClassifierCV(OneVsRestClassifier(model()), cv=2)
    assert VotingClassifier([("only", inner)]).fit(X, Y).predict(X).shape == Y.shape


class Wrapper(BaseEstimator):
    def fit(self, inner):
        return inner.fit(X, Y)


def test_only_a_users_own_wrapper_passes_on_their_word():
    with pytest.raises(ValueError, match=r"inside Wrapper.*assume_independent=True"):
        Wrapper().fit(model())
    assert Wrapper().fit(model(assume_independent=True)).certificate_.assume_independent
    with pytest.raises(ValueError, match="inside AdaBoostClassifier"):
        AdaBoostClassifier(model(assume_independent=True)).fit(X, Y)
