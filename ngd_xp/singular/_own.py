"""The families behind a user's own model, whose methods are written for one θ."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array
from ._arrays import EPS, as_array, each
from ._differences import differentiate
from ._family import Family, Matrix, Root

Method = Callable[..., Any] | None


class Written(NamedTuple):
    """The methods that the user overrode, bound and with no checks."""

    sample: Method
    log_prob: Method
    score: Method
    fisher: Method
    kl: Method
    kl_grad: Method
    quadrature: Method


@dataclass
class Overridden(Family):
    """The user's methods on each θ in turn, and `base` for the rest."""

    base: Family
    own: Written

    def _named(self, method: str) -> str:
        return f"{type(self.model).__name__}.{method}"

    def sample(self, theta: Array, n: int, rng: np.random.Generator) -> Array:
        if (sample := self.own.sample) is None:
            return self.base.sample(theta, n, rng)
        shape = (n, *self.model.event_shape)
        return each(self._named("sample"), lambda one: sample(one, n, rng), shape, theta)

    def log_prob(self, theta: Array, data: Array) -> Array:
        if self.own.log_prob is None:
            return self.base.log_prob(theta, data)
        return each(self._named("log_prob"), self.own.log_prob, data.shape[1:2], theta, data)

    def score(self, theta: Array, data: Array) -> Array:
        if self.own.score is None:
            return self.base.score(theta, data)
        shape = (data.shape[1], theta.shape[1])
        return each(self._named("score"), self.own.score, shape, theta, data)

    def information(self, theta: Array) -> Root | Matrix:
        if self.own.fisher is None:
            return self.base.information(theta)
        return Matrix.of(each(self._named("fisher"), self.own.fisher, theta.shape[1:] * 2, theta))

    def kl(self, truth: Array, theta: Array) -> Array:
        if self.own.kl is None:
            return self.base.kl(truth, theta)
        return each(self._named("kl"), self.own.kl, (), truth, theta)

    def kl_grad(self, truth: Array, theta: Array) -> Array:
        if self.own.kl_grad is None:
            return self.base.kl_grad(truth, theta)
        return each(self._named("kl_grad"), self.own.kl_grad, theta.shape[1:], truth, theta)

    def quadrature(self, theta: Array) -> tuple[Any, Any]:
        points, weights = (self.own.quadrature or self.base.quadrature)(theta.copy())
        return points, weights

    def check(self, theta: Array) -> None:
        self.base.check(theta)

    def check_data(self, data: Array) -> None:
        self.base.check_data(data)

    def has_zeros(self) -> bool:
        return self.own.log_prob is not None or self.base.has_zeros()

    def doubt(self, theta: Array) -> tuple[Array, str]:
        return self.base.doubt(theta)

    def context(self, theta: Array, data: Array, rows: Array) -> tuple[Array, Array]:
        return self.base.context(theta, data, rows)

    def excitation(self, theta: Array, data: Array) -> Array:
        return self.base.excitation(theta, data)


@dataclass
class Derived(Family):
    """The defaults: the score from differences, and G and the divergence from the quadrature."""

    own: Written

    @property
    def _whole(self) -> Family:
        return Overridden(self.model, self, self.own)

    def sample(self, theta: Array, n: int, rng: np.random.Generator) -> Array:
        self.lacks("sample(theta, n, rng)")

    def log_prob(self, theta: Array, data: Array) -> Array:
        self.lacks("log_prob(theta, data)")

    def _differences(self, theta: Array, data: Array) -> tuple[Array, Array]:
        def log_prob(moved: Array) -> Array:
            self.check(moved[None])
            return self._whole.log_prob(moved[None], data[None])[0]

        return differentiate("log_prob", log_prob, theta)

    def score(self, theta: Array, data: Array) -> Array:
        shape = (data.shape[1], theta.shape[1])
        return each("score", lambda *one: self._differences(*one)[0], shape, theta, data)

    def _rule(self, theta: Array) -> tuple[Array, Array]:
        """The user's quadrature for one θ, less the points that have no weight."""
        what, event = f"{type(self.model).__name__}.quadrature", self.model.event_shape
        rule = self._whole.quadrature(theta)
        points, weights = (as_array(f"The result of {what}", x) for x in rule)
        if weights.ndim != 1 or points.shape != (*weights.shape, *event):
            raise TypeError(
                f"{what} must return points (M, *event_shape) and weights (M,); got {points.shape} "
                f"and {weights.shape}, and event_shape is {event}."
            )
        if (weights < 0).any() or abs(weights.sum() - 1) > 1e-9:
            raise ValueError(
                f"The weights of {what} must not be negative, and must sum to 1; their sum is "
                f"{weights.sum():.12g}. Include the density in them, and cover its tails."
            )
        return points[None, weights > 0], weights[weights > 0]

    def information(self, theta: Array) -> Root:
        R, sizes = np.zeros((*theta.shape, theta.shape[1])), np.empty(theta.shape)
        for i, one in enumerate(theta):
            points, weights = self._rule(one)
            if self.own.score is None:
                scores, errors = self._differences(one, points[0])
            else:
                scores, errors = self._whole.score(one[None], points)[0], 0.0
            R[i, : len(weights)] = np.linalg.qr(np.sqrt(weights)[:, None] * scores, mode="r")
            sizes[i] = np.sqrt(weights @ (np.abs(scores) + errors / EPS) ** 2)
        return Root(R, sizes)

    def kl(self, truth: Array, theta: Array) -> Array:
        def one(*pair: Array) -> Array:
            points, weights = self._rule(pair[0])
            true, other = self._whole.log_prob(np.stack(pair), points)
            return weights @ (true - other)

        return np.maximum(each("kl", one, (), truth, theta), 0.0)

    def kl_grad(self, truth: Array, theta: Array) -> Array:
        def one(true: Array, point: Array) -> Array:
            points, weights = self._rule(true)
            return -weights @ self._whole.score(point[None], points)[0]

        return each("kl_grad", one, theta.shape[1:], truth, theta)
