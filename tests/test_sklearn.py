import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

from widegauss.sklearn import CertifiedClassifier


@parametrize_with_checks([CertifiedClassifier(width=32, epochs=6, votes=15, mc_error=0.05)])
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
    with pytest.raises(ValueError, match="feature names"):
        model.predict(X_test[X_test.columns[::-1]])
