"""A network with Gaussian noise on its output, as a statistical model."""

import itertools
import math
from typing import Any

import numpy as np

from .._backend import NUMPY, Array, sharded
from .._checks import as_count, as_number
from .._fisher import fisher
from .._network import Data, Parts, Perceptron, Tangent, check_network
from ..dynamics import draw, mean_field, population_loss
from ._arrays import LOG_ROOT_2PI, as_array, export
from ._model import Model

_ODD = ("tanh", "bipolar", "erf")


def _check_single(net: Any) -> None:
    check_network(net)
    if net.backend is not NUMPY or sharded(net.parts.W):
        raise TypeError("net must hold NumPy arrays, as ngd_xp.singular runs on NumPy alone.")
    if net.layout.batch:
        raise ValueError(
            f"net must be one network; got a batch of shape {net.layout.batch}. Give the batch "
            "axes to theta."
        )


class PerceptronModel(Model):
    """y ~ N(f(x; θ), σ²I) with x ~ N(0, I), where θ is ordered like ``net.parameters``.

    An example is the row (x, y), of n + p numbers. `log_prob` is log p(y | x). G is that of
    `ngd_xp.fisher`, and the divergence is `dynamics.population_loss` over σ².

    Parameters
    ----------
    net : Perceptron
        It gives the shape, the activation and the frozen parts. Its trained parts are ignored.
    noise_std : float
        σ.

    Examples
    --------
    >>> import numpy as np, ngd_xp as ngd
    >>> unit = PerceptronModel(ngd.Perceptron(np.ones((2, 1)), a=[1.0], activation="erf"))
    >>> unit.names
    ('w1_1', 'w1_2', 'a1')
    >>> print(f"{unit.kl([1.0, 0.0, 1.0], [0.0, 0.0, 0.0]):.6f}")
    0.166667
    """

    def __init__(self, net: Perceptron, noise_std: float = 1.0) -> None:
        _check_single(net)
        self._net = net.with_parts(net.parts, np.float64)
        self._sigma, layout = as_number("noise_std", noise_std), net.layout
        shapes = layout.shapes | {"a": (layout.m, *layout.outputs), "c": layout.outputs}
        self.names = tuple(
            part.lower() + "_".join(str(i + 1) for i in index)
            for part in layout.trained
            for index in np.ndindex(shapes[part])
        )
        self.event_shape = (layout.n + layout.p,)

    def network(self, theta: Any) -> Perceptron:
        """The network at θ, or the batch of them."""
        theta, batch = self._checked("theta", theta)
        return self._build(theta, batch)

    def singular_distances(self, theta: Any) -> dict[str, Array]:
        """The Euclidean distance, (...), from θ to each piece of the singular set.

        The pieces are aᵢ = 0, wᵢ = 0 and wᵢ = ±wⱼ, where equal or opposite units include their
        thresholds. It needs an odd activation, and that W, a and any b are trained.

        Examples
        --------
        >>> import ngd_xp as ngd
        >>> pair = PerceptronModel(ngd.Perceptron([[1.0, 1.0]], a=[1.0, 1.0]))
        >>> [piece for piece, x in pair.singular_distances([2, -2, 0, 1]).items() if x == 0]
        ['a1 = 0', 'w1 = -w2']
        """
        net, (theta, batch) = self._net, self._checked("theta", theta)
        if net.activation not in _ODD or net.a is None or {"W", "a", "b"} & set(net.frozen):
            raise ValueError(
                f"The singular set is listed for an activation among {_ODD}, with W, a and any b "
                f"trained; got {net!r}. Look at the eigenvalues of fisher(theta) instead."
            )
        W, a, b, _ = self._build(theta).parts
        units = np.concat([W, b[..., None]], axis=-1)
        pieces: dict[str, Array] = {}
        for i in range(W.shape[1]):
            pieces |= {f"a{i + 1} = 0": a[:, i], f"w{i + 1} = 0": W[:, i]}
        for i, j in itertools.combinations(range(W.shape[1]), 2):
            pieces[f"w{i + 1} = w{j + 1}"] = (units[:, i] - units[:, j]) / math.sqrt(2)
            pieces[f"w{i + 1} = -w{j + 1}"] = (units[:, i] + units[:, j]) / math.sqrt(2)
        return {key: export(key, np.linalg.norm(x, axis=-1), *batch) for key, x in pieces.items()}

    def critical_line(self, narrow: Perceptron, shares: Any, unit: int = 0) -> Array:
        """The θ that split one unit of `narrow` in two, with output weights λa and (1 − λ)a.

        They all have `narrow`'s output. So if that is a critical point of a loss, they are a line
        of critical points of this model, and `loss_hessian` tells its saddles from its minima.

        Parameters
        ----------
        narrow : Perceptron
            Like this model's network, with one unit fewer. Its W, a and any b must be trained.
        shares : array, (...)
            λ, any real numbers.
        unit : int
            The unit to split, from 0. Its copy comes last.

        Returns
        -------
        array, (..., dim)

        Examples
        --------
        >>> import ngd_xp as ngd
        >>> pair = PerceptronModel(ngd.Perceptron([[1.0, 1.0]], a=[1.0, 1.0]))
        >>> pair.critical_line(ngd.Perceptron([[3.0]], a=[2.0]), [0.25, 1.5])
        array([[ 3. ,  3. ,  0.5,  1.5],
               [ 3. ,  3. ,  3. , -1. ]])
        """
        _check_single(narrow)
        net, ours, theirs = self._net, self._net.layout, narrow.layout
        if (
            (ours.n, ours.m - 1, ours.outputs, ours.trained, net.activation)
            != (theirs.n, theirs.m, theirs.outputs, theirs.trained, narrow.activation)
            or "a" not in ours.trained
            or net.frozen + narrow.frozen
        ):
            raise ValueError(
                f"narrow must be like {net!r} with one unit fewer, and both must have a and no "
                f"frozen part; got {narrow!r}."
            )
        if as_count("unit", unit) >= theirs.m:
            raise ValueError(f"unit must be below narrow's {theirs.m} units, got {unit}.")
        shares, order = as_array("shares", shares), [*range(theirs.m), unit]
        W, a, b, c = (np.repeat(x.astype(float), shares.size, axis=0) for x in narrow.parts)
        a = a[:, order]
        a[:, unit] *= shares.reshape(-1, 1)
        a[:, -1] *= 1 - shares.reshape(-1, 1)
        theta = ours.join(NUMPY, Parts(W[:, order], a, b[:, order], c))
        return export("The line", theta, *shares.shape)

    def __repr__(self) -> str:
        return f"PerceptronModel({self._net!r}, noise_std={self._sigma})"

    def _build(self, theta: Array, batch: tuple[int, ...] | None = None) -> Perceptron:
        net, layout, batch = self._net, self._net.layout, (len(theta),) if batch is None else batch
        parts = net.parts._replace(**layout.split(NUMPY, theta))
        shapes = (layout.m, layout.n), (layout.m, *layout.outputs), (layout.m,), layout.outputs
        W, a, b, c = (
            np.broadcast_to(x, (len(theta), *x.shape[1:])).reshape((*batch, *shape))
            if name in net._given
            else None
            for name, x, shape in zip(Parts._fields, parts, shapes, strict=True)
        )
        assert W is not None
        return Perceptron(W.mT, a, b, c, activation=net.activation, frozen=net.frozen)

    def _sample(self, theta: Array, n: int, rng: np.random.Generator) -> Array:
        x, y = draw(self._build(theta), n, self._sigma, rng)
        return np.concat([x, y.reshape(len(theta), n, self._net.layout.p)], axis=-1)

    def _table(self, data: Array) -> Data:
        n = self._net.layout.n
        return Data(NUMPY, data[..., :n], data[..., n:])

    def _residuals(self, net: Perceptron, table: Data) -> Array:
        return (table.z - table.outputs(net.parts, net.activation)) / self._sigma

    def _jacobian(self, net: Perceptron, table: Data) -> Array:
        layout = net.layout
        columns = Tangent(table, net.parts, net.activation, layout).columns()
        columns = columns.reshape(layout.count, layout.d, layout.p, table.rows)
        return columns.transpose(0, 3, 2, 1) * (table.rows**0.5 / self._sigma)

    def _log_prob(self, theta: Array, data: Array) -> Array:
        r = self._residuals(self._build(theta), self._table(data))
        return -np.vecdot(r, r) / 2 - r.shape[-1] * (LOG_ROOT_2PI + math.log(self._sigma))

    def _score(self, theta: Array, data: Array) -> Array:
        net, table = self._build(theta), self._table(data)
        return (self._residuals(net, table)[..., None] * self._jacobian(net, table)).sum(axis=2)

    def _excitation(self, theta: Array, data: Array) -> Array:
        return self._jacobian(self._build(theta), self._table(data))

    def _root(self, theta: Array) -> None:
        return None

    def _fisher(self, theta: Array) -> Array:
        return fisher(self._build(theta), self._sigma).to_dense()

    def _kl(self, theta: Array, truth: Array) -> Array:
        return population_loss(self._build(theta), self._build(truth)) / self._sigma**2

    def _kl_grad(self, theta: Array, truth: Array) -> Array:
        return mean_field(self._build(theta), self._build(truth), noise_std=self._sigma)
