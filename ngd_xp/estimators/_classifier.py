"""The classifier."""

from typing import Any, Self

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import column_or_1d

from .._backend import Array
from .._network import Perceptron
from ._base import Base
from ._table import Table, on_host


class NaturalGradientClassifier(Base, ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A one-hidden-layer network for classes, with no learning rate.

    It minimises the cross-entropy. Two classes take one logit and more take one each. A `y` of
    shape (N, p) that holds 0 and 1 gives each row any number of p labels.

    Its parameters are those of `NaturalGradientRegressor`, and so are its attributes, but that it
    has `classes_` and no `noise_std_`. The outputs of `net_` are the logits.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> model = NaturalGradientClassifier(4, random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.95
    True
    """

    classes_: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _learn_classes(self, y: Any, classes: Any) -> None:
        self._several = y.ndim == 2
        known = np.unique(y) if classes is None else classes
        self.classes_ = np.arange(y.shape[1]) if self._several else known
        if len(self.classes_) < 2:
            raise ValueError(
                f"A classifier needs two classes or more, but got one class: {known.tolist()}. "
                "Add rows of another class."
            )
        self._loss = "logistic" if self._several or len(known) == 2 else "softmax"

    def _encode(self, X: Array, y: Array, sample_weight: Any, first: bool, classes: Any) -> Table:
        y = y.toarray() if hasattr(y, "toarray") else y
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        labels, (X, y, weights) = y, Table.weighted(X, y, sample_weight)
        check_classification_targets(y)
        if y.ndim == 2 and (
            type_of_target(y) != "multilabel-indicator" or not np.isin(y, (0, 1)).all()
        ):
            raise ValueError(
                "A y with several columns must hold 0 and 1 alone. For several classes in each "
                "column, wrap this in sklearn.multioutput.MultiOutputClassifier."
            )
        if first:
            # Rows of weight zero add no class, unless a resampling has left only one.
            self._learn_classes(y if len(np.unique(y)) > 1 else labels, classes)
        elif y.ndim == 1 and not (classes is None or np.array_equal(classes, self.classes_)):
            raise ValueError(f"classes must stay {self.classes_.tolist()}; got {classes.tolist()}.")
        if self._several != (y.ndim == 2):
            raise ValueError(f"y must have as many axes as in the first fit; got shape {y.shape}.")
        if self._several:
            return Table(X, y.astype(X.dtype), weights)
        if new := set(np.unique(y).tolist()) - set(self.classes_.tolist()):
            raise ValueError(
                f"y has the labels {sorted(new)}, which are not among the classes "
                f"{self.classes_.tolist()}. List all classes in the first partial_fit, or call fit "
                "with warm_start=False."
            )
        z = (y[:, None] == self.classes_).astype(X.dtype)
        return Table(X, z if self._loss == "softmax" else z[:, 1], weights)

    def _decide(self, logits: Array) -> Any:
        return logits.argmax(axis=1) if self._loss == "softmax" else (logits > 0).astype(int)

    def _score(self, held_out: Table, net: Perceptron) -> float:
        truth, guess = self._decide(held_out.z), self._decide(net(held_out.x))
        return float(accuracy_score(truth, guess, sample_weight=held_out.weights))

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Make one pass of small steps over these rows, which may be few and may lack classes.

        The first call must list all `classes`. With several labels a row, the columns of `y`
        are the classes, whatever that lists.
        """
        if classes is None and not self.__sklearn_is_fitted__():
            raise ValueError("The first call of partial_fit must list all the labels as classes=.")
        classes = None if classes is None else np.unique(on_host("classes", classes))
        return self._partial_fit(X, y, sample_weight, classes)

    def decision_function(self, X: Any) -> Array:
        """The logits: (N,) for two classes, and otherwise (N, p)."""
        x = self._inputs(X)
        return self._net(x)

    def predict(self, X: Any) -> Any:
        """The likeliest class of each row or, for several labels a row, 0 or 1 for each."""
        logits = self.decision_function(X)
        chosen = self._decide(logits)
        return chosen if self._several else self.classes_[chosen]

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, which stays finite where that underflows."""
        logits = self.decision_function(X)
        if self._loss == "softmax":
            return log_softmax(logits, axis=1)
        return log_expit(logits if self._several else np.stack([-logits, logits], axis=1))

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, (N, classes)."""
        return np.exp(self.predict_log_proba(X))
