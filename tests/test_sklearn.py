import io
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from loans import loans
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

import widegauss as wg
from widegauss.data.split import random_split
from widegauss.sklearn import CertifiedClassifier

pytestmark = pytest.mark.filterwarnings(
    "ignore::widegauss.TrainingWarning", "ignore::widegauss.RedrawWarning"
)
QUICK = {"width": 32, "epochs": 1, "votes": 15, "mc_error": 0.05}
# Rows of weight 0 are still counted, and repeated rows would not be an independent sample.
WEIGHTS_ARE_NOT_REPEATS = {"check_sample_weight_equivalence_on_dense_data": "by design"}


@parametrize_with_checks(
    [CertifiedClassifier(**QUICK), CertifiedClassifier(**QUICK, rule="single")],
    expected_failed_checks=lambda _: WEIGHTS_ARE_NOT_REPEATS,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_defaults_on_unscaled_columns_and_string_labels():
    data = load_breast_cancer(as_frame=True)
    labels = pd.Series(data.target_names[data.target])
    X, X_test, y, y_test = train_test_split(data.data, labels, random_state=0)
    model = CertifiedClassifier().fit(X, y)
    cert = model.certificate_
    assert cert.examples == cert.excluded == len(X) // 2
    assert np.mean(model.predict_stochastic(X_test, random_state=0) != y_test) < cert.bound < 0.2
    assert 1 - model.score(X_test, y_test) < cert.vote_bound
    np.testing.assert_array_equal(
        model.predict_proba(X_test[::-1]), model.predict_proba(X_test)[::-1]
    )
    np.testing.assert_array_equal(model.predict(X_test.iloc[:, ::-1]), model.predict(X_test))
    with pytest.raises(ValueError, match="no column 'mean radius'"):
        model.predict(X_test.iloc[:, 1:])
    assert wg.verify(cert, model.net_, X, y == "malignant")


def inputs_and_labels(*args, **kwargs):
    X = loans(*args, **kwargs)
    return X, X.pop("state")


@pytest.mark.parametrize("rule", ["vote", "single"])
def test_a_table_as_it_is(rule):
    (X, y), (X_new, y_new) = inputs_and_labels(), inputs_and_labels(2000, seed=1)
    X = X.astype({"age": "Int64", "region": "category"})
    model = CertifiedClassifier(rule=rule, epochs=3, allow_new_categories=True).fit(X, y)
    error = np.mean(model.predict_stochastic(X_new, random_state=0) != y_new)
    assert error < model.certificate_.bound < 0.2
    assert set(model.predict(X_new.assign(region="west"))) == {"late", "paid"}


def test_the_single_rule_predicts_with_the_certified_network():
    X, y = inputs_and_labels()
    model = CertifiedClassifier(**QUICK, rule="single", by_class=True).fit(X, y)
    counted = random_split(600, 0.5, model.seed_)[1].numpy()
    cert = model.certificate_
    assert cert.errors == (model.predict(X) != y).iloc[counted].sum()
    assert (cert.confidence, len(cert.class_bounds)) == (0.965, 2)


def test_only_the_priors_rows_and_weights_shape_the_single_network():
    (X, y), weights = inputs_and_labels(), np.ones(600)
    model = CertifiedClassifier(**QUICK, rule="single", class_weight="balanced")
    model.set_params(allow_new_categories=True)
    first = clone(model).fit(X, y, weights)
    counted = random_split(600, 0.5, first.seed_)[1].numpy()
    X.loc[counted, ["size", "region"]], weights[counted] = [-5.0, "west"], 0
    y[counted] = np.random.default_rng(0).permutation(y[counted])
    y[counted[:20]] = "late"
    second = model.fit(X, y, weights)
    np.testing.assert_array_equal(first.predict_proba(X), second.predict_proba(X))
    assert second.certificate_.examples == 300


@pytest.mark.parametrize("rule", ["vote", "single"])
def test_weights_recover_a_rare_class(rule):
    random = np.random.default_rng(0)
    rare = random.random(1500) < 0.05
    X, y = random.normal(size=(1500, 2)) + rare[:, None], np.where(rare, "rare", "common")

    def recall(class_weight=None, sample_weight=None):
        model = CertifiedClassifier(**QUICK, rule=rule, class_weight=class_weight)
        return np.mean(model.fit(X, y, sample_weight).predict(X[rare]) == "rare")

    weighted = [recall("balanced"), recall({"rare": 19}), recall(sample_weight=1 + 18 * rare)]
    assert recall() < 0.3 and min(weighted) > 0.6


def test_rows_that_differ_only_in_float64_are_learned_and_counted():
    X = np.random.default_rng(0).normal(size=(400, 2))
    model = CertifiedClassifier(**QUICK, rule="single").fit(1.7e9 + X, X[:, 0] > 0)
    assert model.certificate_.examples == 200 and model.certificate_.bound < 0.15


def test_a_failed_fit_changes_nothing():
    X, y = inputs_and_labels()
    model = CertifiedClassifier(**QUICK).fit(X, y)
    before = dict(vars(model))
    with pytest.raises(ValueError, match="row 0 has 'inf'"):
        model.fit(X[["size"]].assign(size=np.r_[np.inf, X["size"][1:]]), y == "late")
    assert vars(model).keys() == before.keys()
    assert all(value is before[name] for name, value in vars(model).items())


def test_a_rows_vote_is_the_one_it_gets_alone():
    X, y = inputs_and_labels()
    model = CertifiedClassifier(**QUICK, prior_std=2.0).fit(X, y)
    alone = [model.predict_proba(X.iloc[[row]])[0] for row in range(20)]
    np.testing.assert_array_equal(model.predict_proba(X)[:20], alone)
    assert len(np.unique(alone)) > 3


def test_only_contested_rows_are_drawn_and_the_answers_are_the_votes():
    (X, y), (X_new, _) = inputs_and_labels(), inputs_and_labels(1000, seed=1)
    model = CertifiedClassifier(width=32, epochs=2, mc_error=0.05).fit(X, y)
    voted = model.classes_[model.predict_proba(X_new).argmax(1)]
    with mock.patch.object(model.net_, "votes", wraps=model.net_.votes) as votes:
        np.testing.assert_array_equal(model.predict(X_new), voted)
    assert 0 < len(votes.call_args.args[0]) < 500


@pytest.mark.parametrize("labels", [[2020, 2021], [0, 1], [1, 0]])
def test_columns_are_matched_by_labels_that_are_not_text(labels):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=labels)
    model = CertifiedClassifier(**QUICK, rule="single").fit(X, X.iloc[:, 0] > 0)
    np.testing.assert_array_equal(model.encode(X.iloc[:, ::-1]), X)
    np.testing.assert_array_equal(model.encode(X.to_numpy()), X)
    if labels != [0, 1]:
        with pytest.raises(ValueError, match=f"no column 'x{labels[0]}'"):
            model.predict(X.set_axis([7, 8], axis=1))


@pytest.mark.parametrize(("dtype", "kind"), [("Int64", "i"), ("boolean", "b")])
def test_nullable_labels_keep_their_kind(dtype, kind):
    X, y = inputs_and_labels(200)
    labels, model = (y == "late").astype(dtype), CertifiedClassifier(**QUICK, rule="single")
    assert model.fit(X, labels).predict(X).dtype.kind == kind
    with pytest.raises(ValueError, match=r"y is missing .* in row 3"):
        model.fit(X, labels.mask(labels.index == 3))


@pytest.mark.filterwarnings("error::widegauss.RedrawWarning")
def test_other_settings_on_one_hold_out_are_warned_of_but_a_refit_is_not():
    rows, model = inputs_and_labels(200, seed=77), CertifiedClassifier(**QUICK, rule="single")
    model.fit(*rows).fit(*rows).set_params(width=16, prior_choices=2).fit(*rows)
    with pytest.warns(wg.RedrawWarning, match="does not pay for 1 of them"):
        model.set_params(width=8).fit(*rows)


class OnlyTheEstimator(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("widegauss"):
            assert (module, name) == ("widegauss.sklearn", "CertifiedClassifier")
        return super().find_class(module, name)


@pytest.mark.parametrize("activation", ["relu", torch.atan, torch.nn.PReLU()])
@pytest.mark.parametrize("rule", ["vote", "single"])
def test_a_pickle_names_no_other_class_of_ours_and_loses_nothing(rule, activation):
    X, y = load_breast_cancer(return_X_y=True)
    model = CertifiedClassifier(**QUICK, rule=rule, activation=activation).fit(X, y)
    again = OnlyTheEstimator(io.BytesIO(pickle.dumps(model))).load()
    assert again.certificate_ == model.certificate_
    assert wg.verify(again.certificate_, again.net_, again.encode(X), y)
    np.testing.assert_array_equal(again.predict_proba(X[:20]), model.predict_proba(X[:20]))
