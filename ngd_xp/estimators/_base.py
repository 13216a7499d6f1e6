"""What the regressor and the classifier share: their settings, and the calls of `train`."""

import contextlib
import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from .._activations import Activation
from .._backend import Array
from .._checks import as_count, as_flag, as_number
from .._network import Perceptron
from .._train import train
from ..optim import DampedNaturalGradient
from ..optim._evidence import FIRST_DECAY
from ._monitor import Monitor
from ._online import one_pass
from ._scaling import Scaling, Scalings, on_raw_table, rescaled
from ._table import FLOATS, Table, on_host

_FIRST_DAMPING = 0.01
_DEAD = 1e-3  # a unit whose standardised weights are all smaller sits on a saddle
_SETTLED_ROWS = 100  # after so many, `partial_fit` trusts its scaling


class Base(BaseEstimator, ABC):  # type: ignore[misc]
    def __init__(
        self,
        hidden_units: int = 16,
        activation: str | Activation = "tanh",
        *,
        alpha: float | str = "evidence",
        matrix: str = "auto",
        max_iter: int = 200,
        tol: float = 1e-4,
        n_iter_no_change: int = 10,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.hidden_units = hidden_units
        self.activation = activation
        self.alpha = alpha
        self.matrix = matrix
        self.max_iter = max_iter
        self.tol = tol
        self.n_iter_no_change = n_iter_no_change
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose

    _loss: str
    _net: Perceptron  # on the standardised table
    _scaled: Scalings
    _seen: Array  # the number of rows so far, and their weight
    _settings: tuple[DampedNaturalGradient, str | Activation] | None  # those of the last `fit`
    loss_curve_: list[float]

    @abstractmethod
    def _encode(self, X: Array, y: Array, sample_weight: Any, first: bool, classes: Any) -> Table:
        """The table for `train`, but not yet standardised."""

    @abstractmethod
    def _score(self, held_out: Table, net: Perceptron) -> float: ...

    def _finish(self, table: Table | None) -> None:
        """Called after each fit with its standardised table, and after `partial_fit` with None."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "net_")

    def _optimizer(self) -> DampedNaturalGradient:
        """It checks every setting."""
        for name in ("hidden_units", "max_iter", "n_iter_no_change"):
            as_count(name, getattr(self, name), least=1)
        for name in ("early_stopping", "warm_start"):
            as_flag(name, getattr(self, name))
        as_number("tol", self.tol, zero=True)
        if as_number("validation_fraction", self.validation_fraction) >= 1:
            raise ValueError(
                f"validation_fraction must be below 1; got {self.validation_fraction}."
            )
        if not isinstance(self.alpha, str):
            as_number("alpha", self.alpha, zero=True)
        elif self.alpha != "evidence":
            raise ValueError(f'alpha must be a number or "evidence"; got {self.alpha!r}.')
        return DampedNaturalGradient(_FIRST_DAMPING, matrix=self.matrix, weight_decay=self.alpha)

    def _generator(self) -> np.random.Generator:
        if isinstance(self.random_state, np.random.Generator):
            return self.random_state
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31, size=4))

    def _table(self, X: Any, y: Any, sample_weight: Any, first: bool, classes: Any = None) -> Table:
        X, y = on_host("X", X), on_host("y", y)
        X, y = validate_data(self, X, y, dtype=FLOATS, multi_output=True, reset=first)
        return self._encode(X, y, sample_weight, first, classes)

    def _start(self, table: Table, first: bool, rng: np.random.Generator) -> Perceptron:
        """A new network on standardised inputs, or the fitted one. Its dtype rounds nothing."""
        n, m, outputs = table.x.shape[1], self.hidden_units, table.z.shape[1:]
        W, a = rng.normal(0, 0.5 / n**0.5, (n, m)), rng.normal(0, 1.5 / m**0.5, (m, *outputs))
        parts = (W, a, rng.normal(0, 0.5, m), np.zeros(outputs))
        if not first:
            parts = (self._net.W, self._net.a, self._net.b, self._net.c)
            if parts[1].shape != (m, *outputs):
                raise ValueError(
                    f"The fitted network has a of shape {parts[1].shape}, but hidden_units and y "
                    f"now ask for {(m, *outputs)}. Call fit with warm_start=False."
                )
        dtype = np.result_type(table.x, table.z, np.float32 if first else self._net.dtype)
        return Perceptron(*(np.asarray(part, dtype) for part in parts), activation=self.activation)

    def _scalings(self, table: Table, *, extend: bool) -> Scalings:
        z, earlier = table.z.reshape(len(table.z), -1), self._scaled if extend else (None, None)
        outputs = Scaling.identity(z.shape[1])
        if self._loss == "squared":
            outputs = Scaling.of(z, table.weights, earlier[1])
        return Scaling.of(table.x, table.weights, earlier[0]), outputs

    def _adopt(self, net: Perceptron, scaled: Scalings, losses: list[float]) -> None:
        self.net_, self._net, self._scaled = on_raw_table(net, scaled), net, scaled
        self.loss_curve_ = [*self.loss_curve_, *losses]
        self.loss_, self.n_iter_ = self.loss_curve_[-1], len(losses)

    def _split(self, table: Table, rng: np.random.Generator) -> tuple[Table, Table]:
        rows, strata = np.arange(len(table.x)), None
        if self._loss != "squared" and (table.z.ndim == 1 or self._loss == "softmax"):
            strata = table.z if table.z.ndim == 1 else table.z.argmax(axis=1)
        seed, size = int(rng.integers(2**31)), self.validation_fraction
        try:
            kept, held = train_test_split(rows, test_size=size, stratify=strata, random_state=seed)
            if len(held) < 2:
                raise ValueError("A score needs two rows.")
        except ValueError as error:
            raise ValueError(
                f"early_stopping cannot hold out {size:g} of {len(rows)} samples: {error} Raise "
                "validation_fraction, or set early_stopping=False."
            ) from None
        return table.take(kept), table.take(held)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the network to a whole table.

        Parameters
        ----------
        X : array-like, (N, n)
        y : array-like, (N,) or (N, p)
        sample_weight : array-like, (N,), optional
            A weight of 2 counts a row twice.
        """
        optimizer, rng = self._optimizer(), self._generator()
        settings = (optimizer, self.activation)
        first = not (self.warm_start and self.__sklearn_is_fitted__())
        with _undone_on_failure(self):
            table, held = self._table(X, y, sample_weight, first), None
            if self.early_stopping:
                table, held = self._split(table, rng)
            scaled, net = self._scalings(table, extend=False), self._start(table, first, rng)
            if first:
                self.loss_curve_, self._state = [], None
            elif settings != self._settings or not all(map(Scaling.equals, scaled, self._scaled)):
                net = rescaled(net, self._scaled, scaled, self._seen[0])
                net, self._state = _revived(net, self._start(table, True, rng)), None
            table, score = _standardised(table, scaled, net), None
            if held is not None:
                score = functools.partial(self._score, _standardised(held, scaled, net))
            monitor = Monitor(
                self.tol, self.n_iter_no_change, self.verbose, optimizer, table.mass(), score
            )
            result = train(
                net,
                table.x,
                table.z,
                optimizer=optimizer,
                loss=self._loss,
                epochs=self.max_iter,
                tol=0,
                sample_weight=table.weights,
                state=self._state,
                callback=monitor,
                progress=False,
            )
            best = monitor.best or result
            self._adopt(best.net, scaled, monitor.losses)
            self._state, self._online, self._settings = best.state, None, settings
            self._seen, self.alpha_ = table.totals(), monitor.alpha(best)
            self.validation_scores_ = monitor.scores or None
            self.best_validation_score_ = max(monitor.scores, default=None)
            self._finish(table)
        if not monitor.satisfied:
            message = f"The fit has not settled after max_iter={self.max_iter}. Raise it, or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        self._optimizer()
        if self.early_stopping:
            raise ValueError("partial_fit holds out no rows. Set early_stopping=False.")
        first, rng = not self.__sklearn_is_fitted__(), self._generator()
        with _undone_on_failure(self):
            table = self._table(X, y, sample_weight, first, classes)
            if first:
                self.loss_curve_, self._online, self._seen = [], None, np.zeros(2)
                self.alpha_ = FIRST_DECAY
                self.validation_scores_ = self.best_validation_score_ = None
            net, scaled = self._start(table, first, rng), self._scalings(table, extend=not first)
            if self._seen[0] >= _SETTLED_ROWS:  # before that, a poor scaling must not stick
                net = rescaled(net, self._scaled, scaled, self._seen[0])
            self.alpha_ = self.alpha_ if isinstance(self.alpha, str) else float(self.alpha)
            rows, weight = self._seen = self._seen + table.totals()
            x, z, weights = _standardised(table, scaled, net)
            batch: tuple[Array, ...] = (x, z)
            if weights is not None or rows != weight:
                batch += ((np.ones(len(x)) if weights is None else weights) * rows / weight,)
            ridge = self.alpha_ / max(rows, weight)
            result = one_pass(net, batch, self._loss, ridge, self._online, rng)
            self._adopt(result.net, scaled, result.loss[1:].tolist())
            self._state, self._online, self._settings = None, result.state, None
            self._finish(None)
        if self.verbose:
            print(f"Iteration {len(self.loss_curve_)}, loss = {self.loss_:.8f}")
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² for the regressor, and accuracy for the classifier."""
        weights = on_host("sample_weight", sample_weight)
        return float(super().score(X, on_host("y", y), weights))

    def _inputs(self, X: Any) -> Array:
        """Checked and standardised."""
        check_is_fitted(self)
        X = validate_data(self, on_host("X", X), dtype=FLOATS, reset=False)
        return self._scaled[0](X, np.result_type(X.dtype, self._net.dtype))


def _standardised(table: Table, scaled: Scalings, net: Perceptron) -> Table:
    return Table(scaled[0](table.x, net.dtype), scaled[1](table.z, net.dtype), table.weights)


def _revived(net: Perceptron, fresh: Perceptron) -> Perceptron:
    """`net`, with the weights of `fresh` for the units that a penalty has shrunk to nothing."""
    sizes = np.abs(np.column_stack([net.W.T, net.a])).max(axis=1)
    W, b = (np.where(sizes < _DEAD, new, old) for new, old in ((fresh.W, net.W), (fresh.b, net.b)))
    return Perceptron(W, net.a, b, net.c, activation=net.activation)


@contextlib.contextmanager
def _undone_on_failure(estimator: Any) -> Iterator[None]:
    """A call that fails leaves the estimator as it was."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(before)
        raise
