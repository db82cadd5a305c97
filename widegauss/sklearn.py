"""A scikit-learn classifier that comes with a certificate."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from widegauss._utils import checks
from widegauss.certificates import RedrawWarning
from widegauss.data.examples import as_examples, as_tensor
from widegauss.nn import WideNet
from widegauss.workflows import learn_and_certify


class CertifiedClassifier(ClassifierMixin, BaseEstimator):
    """A WideNet whose scaler and prior are learned on `prior_share` of the rows, and whose error
    is certified on the rest.

    `certificate_.bound` covers `predict_stochastic`, and `certificate_.vote_bound` covers
    `predict`. Give it unscaled columns: a scaler, encoder or selector fitted before it in a
    `Pipeline` has seen the certified rows, and makes the certificate false. If you try K settings
    and keep the best, set `prior_choices=K`, and refit the winner.

    The set of classes is taken as known beforehand. `random_state` fixes the split, the prior, the
    training and the vote; the certificate's own draws are always fresh.
    """

    def __init__(
        self,
        *,
        width: int = 256,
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

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y holds one class only, but a classifier needs two or more")
        checks.whole("votes", self.votes)
        self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
        # Float64, since an unscaled column may vary only in digits that float32 lacks.
        net = WideNet(
            X.shape[1],
            self.width,
            len(self.classes_),
            activation=self.activation,
            bias=True,
            prior_std=self.prior_std,
            prior_mean_scale=(1.0, 0.0),
            seed=self.seed_,
        ).double()
        shared = {
            "progress": False,
            "seed": self.seed_,
            "batch_size": min(250, max(32, len(X) // 80)),
        }
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore", RedrawWarning
            )  # scikit-learn refits as a matter of course
            result = learn_and_certify(
                net,
                X,
                labels,
                prior={
                    "share": self.prior_share,
                    "standardize": True,
                    "epochs": self.epochs,
                    "lr": 0.05,
                    **shared,
                },
                posterior={"epochs": -(-self.epochs // 3), "delta": self.delta, **shared},
                delta=self.delta,
                delta_mc=self.delta_mc,
                mc_error=self.mc_error,
                prior_choices=self.prior_choices,
            )
        self.net_, self.certificate_ = result.net, result.certificate
        return self

    def _inputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        return as_tensor("X", validate_data(self, X, dtype=np.float64, reset=False))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The share of `votes` real draws that pick each class.

        A row's draws are keyed by its content, so it gets the same answer in any batch.
        """
        x = self._inputs(X)
        labels = torch.zeros(len(x), dtype=torch.int64)
        keys = as_examples(x, labels).keys()[:, 0]
        shares = [
            self.net_.votes(row[None], draws=self.votes, seed=key ^ self.seed_)
            for row, key in zip(x, keys, strict=True)
        ]
        return torch.cat(shares).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The plurality vote, which is repeatable. `certificate_.vote_bound` covers it."""
        votes = self.predict_proba(X)
        return np.asarray(self.classes_[votes.argmax(1)])

    def predict_stochastic(self, X: Any, *, random_state: Any = None) -> np.ndarray:
        """One fresh draw of the network for each row. `certificate_.bound` covers it."""
        x, seed = self._inputs(X), int(check_random_state(random_state).randint(2**31 - 1))
        return np.asarray(self.classes_[self.net_.predict(x, seed=seed).numpy()])
