"""The log-linear model of binary firing patterns, and its mixed coordinates."""

import itertools
from typing import Any

import numpy as np

from .._backend import Array
from .._checks import as_count
from ._arrays import EPS, Shape, each, export, log_sum_exp
from ._chart import Chart
from ._model import Model, Root

_MOST_NEURONS = 12  # G then has 4095² entries
_NEWTON_STEPS, _LONGEST_STEP = 200, 4.0
_RESOLVED = 1e-4  # the most that the rounding of η may move θ


class NeuralFiring(Model):
    """log p(x) = Σ_A θ_A·Π_{i∈A} xᵢ − ψ, over the sets A of n neurons. An example is n 0s and 1s.

    θ is ordered by the size of the set and then by its members: (θ₁, θ₂, θ₃, θ₁₂, θ₁₃, θ₂₃, θ₁₂₃)
    for three neurons. G is the covariance of the products. It nears a singularity only as the
    probability of some pattern nears 0. Means are exact sums over the 2ⁿ patterns.

    Parameters
    ----------
    n : int
        The number of neurons, at most 12.

    Examples
    --------
    >>> pair = NeuralFiring(2)
    >>> pair.names
    ('theta_1', 'theta_2', 'theta_1_2')
    >>> pair.expectations([0.0, 0.0, 0.0])
    array([0.5 , 0.5 , 0.25])
    """

    def __init__(self, n: int) -> None:
        self._n = n = as_count("n", n, least=1)
        if n > _MOST_NEURONS:
            raise ValueError(
                f"n must be at most {_MOST_NEURONS}, as the model has 2ⁿ − 1 parameters; got {n}."
            )
        sets = [A for size in range(n) for A in itertools.combinations(range(n), size + 1)]
        self.names = tuple("theta_" + "_".join(str(i + 1) for i in A) for A in sets)
        self.event_shape = (n,)
        self._orders = np.array([len(A) for A in sets])
        self._masks = masks = np.array([sum(1 << i for i in A) for A in sets], dtype=np.int16)
        self._products = np.arange(2**n, dtype=np.int16)[:, None] & masks == masks  # (2ⁿ, dim)

    def expectations(self, theta: Any) -> Array:
        """η_A = E Π_{i∈A} xᵢ, (..., dim), in the order of θ. The first n are the firing rates."""
        theta, batch = self._checked("theta", theta)
        return export("eta", self._eta(theta), *batch)

    def mixed_chart(self, order: int) -> Chart:
        """The model over η for the sets of up to `order` neurons, and θ for the larger sets.

        G is block diagonal there: the rates and low correlations are orthogonal to the higher
        interactions. `to_model` is Newton's method.

        Examples
        --------
        >>> NeuralFiring(2).mixed_chart(1).fisher([0.5, 0.5, 0.0]).round(12) + 0
        array([[4.    , 0.    , 0.    ],
               [0.    , 4.    , 0.    ],
               [0.    , 0.    , 0.0625]])
        """
        return Mixed(self, self._count(order))

    def project(self, theta: Any, order: int) -> Array:
        """θ of p_order, (..., dim): it keeps p's η up to `order`, and has no higher interaction.

        It is the nearest such distribution to p, and has the greatest entropy for those η.
        """
        (theta, batch), count = self._checked("theta", theta), self._count(order)
        return export("The projection", self._project(theta, count), *batch)

    def decompose(self, theta: Any) -> Array:
        """KL(p_k ‖ p_{k−1}) for k = 1, …, n, as (..., n): what each order of interaction adds.

        p_n is p, and p₀ is uniform. The terms after the first k sum to KL(p ‖ p_k).

        Examples
        --------
        >>> NeuralFiring(3).decompose([-1, -0.5, 0.2, 0.8, -0.4, 0.3, 1.2])[1:].round(7)
        array([0.0883535, 0.0081368])
        """
        theta, batch = self._checked("theta", theta)
        chain = [self._project(theta, self._count(order)) for order in range(self._n + 1)]
        terms = [self._kl(lower, higher) for lower, higher in itertools.pairwise(chain)]
        return export("The decomposition", np.stack(terms, axis=-1), *batch)

    def __repr__(self) -> str:
        return f"NeuralFiring({self._n})"

    def _count(self, order: int) -> int:
        if as_count("order", order) > self._n:
            raise ValueError(f"order must be at most the {self._n} neurons, got {order}.")
        return int((self._orders <= order).sum())

    def _examples(self, data: Any, batch: Shape) -> tuple[Array, Shape]:
        data, rows = super()._examples(data, batch)
        if (other := data[(data != 0) & (data != 1)]).size:
            raise ValueError(f"data must hold only 0 and 1, for silent and firing; got {other[0]}.")
        return data, rows

    def _logs(self, theta: Array) -> Array:
        """log p of every pattern, (B, 2ⁿ). Neuron i is bit i of a pattern's number."""
        energies = theta @ self._products.T
        return energies - log_sum_exp(energies, -1)[..., None]

    def _eta(self, theta: Array) -> Array:
        return np.exp(self._logs(theta)) @ self._products

    def _numbers(self, data: Array) -> Array:
        return data.astype(np.intp) @ (1 << np.arange(self._n))

    def _centred(self, theta: Array, products: Array) -> Array:
        p = np.exp(self._logs(theta))[:, None, :]
        return np.where(products, p @ ~self._products, -(p @ self._products))

    def _sample(self, theta: Array, n: int, rng: np.random.Generator) -> Array:
        chances = np.exp(self._logs(theta))
        numbers = each("sample", lambda p: rng.choice(len(p), n, p=p), (n,), chances)
        return numbers[..., None] // 2.0 ** np.arange(self._n) % 2

    def _log_prob(self, theta: Array, data: Array) -> Array:
        return np.take_along_axis(self._logs(theta), self._numbers(data), axis=1)

    def _score(self, theta: Array, data: Array) -> Array:
        return self._centred(theta, self._products[self._numbers(data)])

    def _root(self, theta: Array) -> Root:
        weights = np.exp(self._logs(theta) / 2)[..., None]
        return Root.of(weights * self._centred(theta, self._products))

    def _kl(self, theta: Array, truth: Array) -> Array:
        # Σ p₀(e^δ − 1 − δ) has no negative term, so a small divergence keeps its digits.
        own, other = self._logs(truth), self._logs(theta)
        delta, p = other - own, np.exp(own)
        rise = np.where(delta < 1, p * np.expm1(np.minimum(delta, 1)), np.exp(other) - p)
        return (rise - p * delta).sum(axis=1)

    def _kl_grad(self, theta: Array, truth: Array) -> Array:
        return self._eta(theta) - self._eta(truth)

    def _project(self, theta: Array, count: int) -> Array:
        if count == self.dim:
            return theta.copy()
        # An η near 1 has lost the digits of the rare patterns, so a busy neuron's silences count.
        busy = self._eta(theta)[:, : self._n] > 0.5
        mixed = np.where(np.arange(self.dim) < count, self._eta(self._flipped(theta, busy)), 0.0)
        return self._flipped(Mixed(self, count)._forward(mixed), busy) + 0.0

    def _flipped(self, theta: Array, which: Array) -> Array:
        """θ with 1 − xᵢ in place of xᵢ for the neurons `which`, (B, n). It adds no higher order."""
        by_mask = np.zeros((len(theta), 2**self._n))
        by_mask[:, self._masks] = theta
        for i in range(self._n):
            halves = by_mask.reshape(len(theta), 2 ** (self._n - i - 1), 2, 2**i)
            halves[which[:, i], :, 0] += halves[which[:, i], :, 1]
            halves[which[:, i], :, 1] *= -1
        return by_mask[:, self._masks]


class Mixed(Chart):
    """η for the first `count` sets, and θ for the rest."""

    model: NeuralFiring

    def __init__(self, model: NeuralFiring, count: int) -> None:
        low = (name.replace("theta", "eta") for name in model.names[:count])
        self._start(model, (*low, *model.names[count:]))
        self._count = count

    def _solve(self, alpha: Array) -> Array:
        """Minimise the convex ψ(θ) − η·θ over the low θ, by Newton steps that are kept short."""
        k, model = self._count, self.model
        eta, theta, products = alpha[:k], alpha.copy(), model._products[:, :k].astype(float)
        if (outside := (eta <= 0) | (eta >= 1)).any():
            raise ValueError(
                f"{self.names[outside.argmax()]} must lie in (0, 1), got {eta[outside][0]:g}."
            )
        theta[:k] = np.where(model._orders[:k] == 1, np.log(eta / (1 - eta)), 0.0)
        for _ in range(_NEWTON_STEPS):
            logs = model._logs(theta)
            centred = products - (now := np.exp(logs) @ products)
            G = centred.T @ (np.exp(logs)[:, None] * centred)
            inverse = np.linalg.inv(G + np.diag(k * EPS * np.diag(G) + 1e-300))
            step, blur = inverse @ (eta - now), 8 * EPS * np.abs(inverse) @ eta
            if (np.abs(step) <= blur + 1e-10).all():
                if (blur > _RESOLVED).any():
                    break
                theta[:k] += step
                return theta
            # The step is sure to descend once it changes no pattern's log odds by more than 1.
            change = products @ step
            share = min(1.0, _LONGEST_STEP / np.ptp(change))
            while share * np.ptp(change) > 1 and (
                log_sum_exp(logs + share * change, 0) > share * (eta @ step)
            ):
                share /= 2
            theta[:k] += share * step
        listed = ", ".join(f"{name} = {x:g}" for name, x in zip(self.names[:8], eta, strict=False))
        raise ValueError(
            f"no distribution was found with {listed}{', ...' if k > 8 else ''}. They must leave "
            "every pattern a probability clearly above 0."
        )

    def _forward(self, alpha: Array) -> Array:
        with np.errstate(all="ignore"):
            return each("to_model", self._solve, (self.dim,), alpha)

    def _backward(self, theta: Array) -> Array:
        return np.where(np.arange(self.dim) < self._count, self.model._eta(theta), theta)

    def _tangents(self, alpha: Array) -> Array:
        k, T = self._count, np.tile(np.eye(self.dim), (len(alpha), 1, 1))
        R: Array = np.linalg.qr(self.model._root(self._forward(alpha)).R, mode="r")
        inverse = np.linalg.inv(R[:, :k, :k])
        T[:, :k] = inverse @ np.concat([inverse.mT, -R[:, :k, k:]], axis=2)
        return T
