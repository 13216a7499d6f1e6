"""Models in which θ moves the mean of a Gaussian whose covariance is fixed."""

from abc import ABC, abstractmethod

import numpy as np

from .._backend import Array
from ._arrays import LOG_ROOT_2PI
from ._model import Model, Root


class GaussianMean(Model, ABC):
    """x ~ N(μ(θ), LLᵀ). With J = L⁻¹∂μ/∂θ, G = JᵀJ. L is I unless a subclass says otherwise."""

    _log_det = 0.0  # of L

    @abstractmethod
    def _centre(self, theta: Array) -> Array:
        """μ, (B, D)."""

    @abstractmethod
    def _slopes(self, theta: Array) -> Array:
        """∂μ/∂θ, (B, dim, D)."""

    @abstractmethod
    def _sizes(self, theta: Array, slopes: Array) -> Array:
        """As in `Root`."""

    def _whiten(self, x: Array) -> Array:
        return x

    def _colour(self, x: Array) -> Array:
        return x

    def _sample(self, theta: Array, n: int, rng: np.random.Generator) -> Array:
        noise = rng.standard_normal((len(theta), n, *self.event_shape))
        return self._centre(theta)[:, None, :] + self._colour(noise)

    def _residuals(self, theta: Array, data: Array) -> Array:
        return self._whiten(data - self._centre(theta)[:, None, :])

    def _log_prob(self, theta: Array, data: Array) -> Array:
        r = self._residuals(theta, data)
        return -np.vecdot(r, r) / 2 - self._log_det - r.shape[-1] * LOG_ROOT_2PI

    def _score(self, theta: Array, data: Array) -> Array:
        return self._residuals(theta, data) @ self._whiten(self._slopes(theta)).mT

    def _root(self, theta: Array) -> Root:
        slopes = self._slopes(theta)
        return Root(self._whiten(slopes).mT, self._sizes(theta, slopes))

    def _kl(self, theta: Array, truth: Array) -> Array:
        r = self._residuals(theta, self._centre(truth)[:, None, :])[:, 0, :]
        return np.vecdot(r, r) / 2

    def _kl_grad(self, theta: Array, truth: Array) -> Array:
        return -self._score(theta, self._centre(truth)[:, None, :])[:, 0, :]
