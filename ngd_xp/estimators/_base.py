"""What the regressor and the classifier share: their settings, and the calls of `train`."""

import contextlib
import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from .._activations import Activation
from .._backend import NUMPY
from .._checks import as_count, as_number
from .._network import Data, Perceptron
from .._train import TrainResult, train
from ..optim import DampedNaturalGradient
from ..optim._evidence import FIRST_DECAY
from ._monitor import Monitor
from ._online import one_pass
from ._scaling import Floats, Scaling, from_raw, to_raw

FLOATS = (np.float64, np.float32)

_FIRST_DAMPING = 0.01
_DEAD = 1e-3  # a unit whose standardised weights are all smaller sits on a saddle
_SETTLED_ROWS = 100  # after so many, `partial_fit` trusts its scaling


class Table(NamedTuple):
    x: Floats
    z: Floats  # (N, p), or (N,) for a network whose output has no axis
    weights: Floats  # positive, or None

    @property
    def mass(self) -> float:
        """How many rows it counts as."""
        data = Data(NUMPY, self.x[None], None)
        return (
            len(self.x)
            if self.weights is None
            else float(data.weighted(self.weights, (len(self.x),)).mass[0])
        )

    def __call__(self, rows: Any) -> "Table":
        return Table(*(None if part is None else part[rows] for part in self))


def _checked_table(x: Floats, z: Floats, sample_weight: Any) -> Table:
    """Without the rows of weight zero."""
    if sample_weight is None:
        return Table(x, z, None)
    weights = np.asarray(sample_weight)
    weights = np.full(len(x), weights) if weights.ndim == 0 else weights
    Data(NUMPY, x[None], None).weighted(weights, (len(x),))
    return Table(x, z, weights.astype(np.float64))(weights > 0)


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
    _settings: Any

    @abstractmethod
    def _encode(self, X: Any, y: Any, first: bool, classes: Any = None) -> tuple[Floats, Floats]:
        """Checked inputs, and targets for `train`."""

    @abstractmethod
    def _score(self, f: Floats, held_out: Table) -> float: ...

    def _finish(self, table: Table | None) -> None:
        """Called after each fit with its standardised table, and after `partial_fit` with None."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "net_")

    def _optimizer(self) -> DampedNaturalGradient:
        """It checks every setting."""
        for name in ("hidden_units", "max_iter", "n_iter_no_change"):
            as_count(name, getattr(self, name), least=1)
        for name in ("early_stopping", "warm_start"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise TypeError(f"{name} must be True or False; got {getattr(self, name)!r}.")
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

    def _start(self, table: Table, first: bool, rng: np.random.Generator) -> Perceptron:
        """A new network on standardised inputs, or the fitted one."""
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
        dtype = table.x.dtype
        return Perceptron(*(np.asarray(part, dtype) for part in parts), activation=self.activation)

    def _scalings(self, table: Table, *, extend: bool) -> tuple[Scaling, Scaling]:
        z, earlier = table.z.reshape(len(table.z), -1), self._scaled if extend else (None, None)
        outputs = Scaling.identity(z.shape[1])
        if self._loss == "squared":
            outputs = Scaling.of(z, table.weights, earlier[1])
        return Scaling.of(table.x, table.weights, earlier[0]), outputs

    @staticmethod
    def _standardised(table: Table, scaled: tuple[Scaling, Scaling]) -> Table:
        dtype = table.x.dtype
        return Table(scaled[0](table.x, dtype), scaled[1](table.z, dtype), table.weights)

    def _rescaled(self, net: Perceptron, scaled: tuple[Scaling, Scaling]) -> Perceptron:
        """The fitted function, under other scalings."""
        return from_raw(to_raw(net, *self._scaled, np.float64), *scaled, net.dtype)

    def _adopt(self, net: Perceptron, scaled: tuple[Scaling, Scaling], losses: list[float]) -> None:
        self.net_ = to_raw(net, *scaled, net.dtype)
        self._net, self._scaled = net, scaled
        self.loss_curve_: list[float] = [*self.loss_curve_, *losses]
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
        return table(kept), table(held)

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
            table, held = _checked_table(*self._encode(X, y, first), sample_weight), None
            if self.early_stopping:
                table, held = self._split(table, rng)
            scaled, net = self._scalings(table, extend=False), self._start(table, first, rng)
            if first:
                self.loss_curve_, self._state = [], None
            elif settings != self._settings or not all(map(Scaling.equals, scaled, self._scaled)):
                net = _revived(self._rescaled(net, scaled), self._start(table, True, rng))
                self._state = None
            table, score = self._standardised(table, scaled), None
            if held is not None:
                score = functools.partial(self._validate, self._standardised(held, scaled))
            penalty = functools.partial(_penalty, optimizer, table.mass)
            monitor = Monitor(self.tol, self.n_iter_no_change, self.verbose, penalty, score)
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
            self._seen = _totals(table)
            self.alpha_ = float(optimizer._decay(best.state.optimizer)[0])
            self.validation_scores_ = monitor.scores or None
            self.best_validation_score_ = max(monitor.scores, default=None)
            self._finish(table)
        if not monitor.satisfied:
            message = f"The fit has not settled after max_iter={self.max_iter}. Raise it, or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _validate(self, held_out: Table, net: Perceptron) -> float:
        return self._score(net(held_out.x), held_out)

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        self._optimizer()
        if self.early_stopping:
            raise ValueError("partial_fit holds out no rows. Set early_stopping=False.")
        first, rng = not self.__sklearn_is_fitted__(), self._generator()
        with _undone_on_failure(self):
            table = _checked_table(*self._encode(X, y, first, classes), sample_weight)
            if first:
                self.loss_curve_, self._online, self._seen = [], None, np.zeros(2)
                self.alpha_ = FIRST_DECAY
                self.validation_scores_ = self.best_validation_score_ = None
            net, scaled = self._start(table, first, rng), self._scalings(table, extend=not first)
            if self._seen[0] >= _SETTLED_ROWS:  # before that, a poor scaling must not stick
                net = self._rescaled(net, scaled)
            self.alpha_ = self.alpha_ if isinstance(self.alpha, str) else float(self.alpha)
            rows, weight = self._seen = self._seen + _totals(table)
            x, z, weights = self._standardised(table, scaled)
            batch = (
                (x, z)
                if weights is None and rows == weight
                else (x, z, (np.ones(len(x)) if weights is None else weights) * rows / weight)
            )
            ridge = self.alpha_ / max(rows, weight)
            result = one_pass(net, batch, self._loss, ridge, self._online, rng)
            self._adopt(result.net, scaled, result.loss[1:].tolist())
            self._state, self._online, self._settings = None, result.state, None
            self._finish(None)
        if self.verbose:
            print(f"Iteration {len(self.loss_curve_)}, loss = {self.loss_:.8f}")
        return self

    def _inputs(self, X: Any) -> Floats:
        """Checked and standardised."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=FLOATS, reset=False)
        return self._scaled[0](X, np.result_type(X.dtype, self._net.dtype))


def _revived(net: Perceptron, fresh: Perceptron) -> Perceptron:
    """`net`, with the weights of `fresh` for the units that a penalty has shrunk to nothing."""
    sizes = np.abs(np.column_stack([net.W.T, net.a])).max(axis=1)
    W, b = (np.where(sizes < _DEAD, new, old) for new, old in ((fresh.W, net.W), (fresh.b, net.b)))
    return Perceptron(W, net.a, b, net.c, activation=net.activation)


def _penalty(optimizer: DampedNaturalGradient, mass: float, result: TrainResult) -> float:
    energy = np.sum(result.net.W**2) + np.sum(result.net.a**2)
    return float(optimizer._decay(result.state.optimizer)[0] * energy / (2 * mass))


def _totals(table: Table) -> Floats:
    """The number of rows, and their weight."""
    return np.array([len(table.x), len(table.x) if table.weights is None else table.weights.sum()])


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
