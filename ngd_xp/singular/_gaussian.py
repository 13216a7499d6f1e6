"""Models in which θ moves the mean of a Gaussian whose covariance is fixed."""

from abc import abstractmethod

import numpy as np

from .._backend import Array
from ._arrays import LOG_ROOT_2PI
from ._family import Family, Root


class GaussianMean(Family):
    """x ~ N(μ(θ), LLᵀ). With J = L⁻¹∂μ/∂θ, G = JᵀJ. L is I unless a subclass says otherwise."""

    @abstractmethod
    def centre(self, theta: Array) -> Array:
        """μ, (B, D)."""

    @abstractmethod
    def slopes(self, theta: Array) -> Array:
        """∂μ/∂θ, (B, dim, D)."""

    @abstractmethod
    def sizes(self, theta: Array, slopes: Array) -> Array:
        """As in `Root`."""

    def whiten(self, x: Array) -> Array:
        return x

    def colour(self, x: Array) -> Array:
        return x

    def log_det(self) -> float:
        """Of L."""
        return 0.0

    def sample(self, theta: Array, n: int, rng: np.random.Generator) -> Array:
        noise = rng.standard_normal((len(theta), n, *self.model.event_shape))
        return self.centre(theta)[:, None, :] + self.colour(noise)

    def _residuals(self, theta: Array, data: Array) -> Array:
        return self.whiten(data - self.centre(theta)[:, None, :])

    def log_prob(self, theta: Array, data: Array) -> Array:
        r = self._residuals(theta, data)
        return -np.vecdot(r, r) / 2 - self.log_det() - r.shape[-1] * LOG_ROOT_2PI

    def score(self, theta: Array, data: Array) -> Array:
        return self._residuals(theta, data) @ self.whiten(self.slopes(theta)).mT

    def information(self, theta: Array) -> Root:
        slopes = self.slopes(theta)
        return Root(self.whiten(slopes).mT, self.sizes(theta, slopes))

    def kl(self, truth: Array, theta: Array) -> Array:
        r = self._residuals(theta, self.centre(truth)[:, None, :])[:, 0, :]
        return np.vecdot(r, r) / 2

    def kl_grad(self, truth: Array, theta: Array) -> Array:
        return -self.score(theta, self.centre(truth)[:, None, :])[:, 0, :]
