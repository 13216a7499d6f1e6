"""A model in other coordinates."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._backend import Array
from ._arrays import Shape, as_array, each, export
from ._differences import differentiate
from ._model import Model, Root, check_model

Map = Callable[[Array], Any]

_MISMATCH = 1e-6  # of a column's largest entry


class Chart(Model):
    """The distributions of `model` over coordinates α, with θ = to_model(α).

    With T = ∂θ/∂α, the score is Tᵀ∂log p/∂θ. The scores are transformed before G is formed, so a
    bound keeps the digits that TᵀGT would lose. With fewer coordinates, it is a submodel.

    Parameters
    ----------
    model : Model
    names : sequence of str
        The k new coordinates.
    to_model : callable
        From one α, (k,), to θ, (dim,). It may raise ValueError outside its domain.
    jacobian : callable
        From one α to T, (dim, k). Its first result is checked against differences of `to_model`.
    from_model : callable, optional
        From one θ to α. Only the method of that name uses it.

    Examples
    --------
    Two equal components at ±μ:

    >>> from ngd_xp.singular import GaussianMixture
    >>> mirrored = Chart(
    ...     GaussianMixture(2), ["mu"], lambda a: [0.5, -a[0], a[0]], lambda a: [[0], [-1], [1]]
    ... )
    >>> mirrored.fisher([[0.0], [10.0]]).round(12).ravel()
    array([0., 1.])
    """

    def __init__(
        self,
        model: Model,
        names: Sequence[str],
        to_model: Map,
        jacobian: Map,
        from_model: Map | None = None,
    ) -> None:
        self._start(model, names)
        maps = {"to_model": to_model, "jacobian": jacobian, "from_model": from_model}
        for role, function in maps.items():
            if not callable(function) and (function is not None or role != "from_model"):
                raise TypeError(f"{role} must be a function of the parameters, got {function!r}.")
        self._maps, self._trusted = maps, False

    def _start(self, model: Model, names: Sequence[str]) -> None:
        check_model(model)
        listed = isinstance(names, Sequence) and not isinstance(names, str)
        if not (listed and names and all(isinstance(name, str) for name in names)):
            raise TypeError(f"names must be a list of strings, one a coordinate; got {names!r}.")
        self.model, self.names, self.event_shape = model, tuple(names), model.event_shape

    def to_model(self, alpha: Any) -> Array:
        """The model's θ at these coordinates, (..., model.dim)."""
        alpha, batch = self._checked("alpha", alpha)
        return export("theta", self._forward(alpha), *batch)

    def from_model(self, theta: Any) -> Array:
        """The coordinates of the model's θ, (..., dim)."""
        theta, batch = self.model._checked("theta", theta)
        return export("alpha", self._backward(theta), *batch)

    def __repr__(self) -> str:
        return f"<Chart {self.names} of {self.model!r}>"

    def _apply(self, role: str, shape: Shape, points: Array) -> Array:
        if (function := self._maps[role]) is None:
            raise NotImplementedError(f"This Chart has no inverse. Build it with {role}=.")
        with np.errstate(all="ignore"):
            return as_array(f"The result of {role}", each(role, function, shape, points))

    def _forward(self, alpha: Array) -> Array:
        return self._apply("to_model", (self.model.dim,), alpha)

    def _backward(self, theta: Array) -> Array:
        return self._apply("from_model", (self.dim,), theta)

    def _tangents(self, alpha: Array) -> Array:
        """T, (B, model.dim, dim)."""
        T = self._apply("jacobian", (self.model.dim, self.dim), alpha)
        if not self._trusted and len(T):
            slopes, error = differentiate("to_model", lambda a: self._forward(a[None])[0], alpha[0])
            wrong = np.abs(slopes - T[0]) > _MISMATCH * np.abs(T[0]).max(axis=0) + 100 * error
            if wrong.any():
                i, j = np.argwhere(wrong)[0]
                raise ValueError(
                    f"jacobian gives {T[0, i, j]:g} for ∂{self.model.names[i]}/∂{self.names[j]}, "
                    f"but differences of to_model give {slopes[i, j]:g}. It needs a row for each "
                    "of the model's parameters, and a column for each coordinate."
                )
            self._trusted = True
        return T

    def _check(self, theta: Array) -> None:
        super()._check(theta)
        self.model._check(self._forward(theta))

    def _examples(self, data: Any, batch: Shape) -> tuple[Array, Shape]:
        return self.model._examples(data, batch)

    def _sample(self, theta: Array, n: int, rng: np.random.Generator) -> Array:
        return self.model._call("sample", self._forward(theta), n, rng)

    def _log_prob(self, theta: Array, data: Array) -> Array:
        return self.model._call("log_prob", self._forward(theta), data)

    def _score(self, theta: Array, data: Array) -> Array:
        return self.model._call("score", self._forward(theta), data) @ self._tangents(theta)

    def _root(self, theta: Array) -> Root | None:
        if (root := self.model._factored(self._forward(theta))) is None:
            return None
        T = self._tangents(theta)
        return Root(root.R @ T, (root.sizes[:, None, :] @ np.abs(T))[:, 0, :])

    def _information(self, theta: Array) -> tuple[Array, Array]:
        if (root := self._root(theta)) is not None:
            return root.R.mT @ root.R, root.sizes * np.linalg.norm(root.R, axis=1)
        (G, sizes), T = self.model._information(self._forward(theta)), self._tangents(theta)
        G = T.mT @ G @ T
        return (G + G.mT) / 2, (sizes[:, None, :] @ T**2)[:, 0, :]

    def _fisher(self, theta: Array) -> Array:
        return self._information(theta)[0]

    def _doubt(self, theta: Array) -> tuple[Array, str]:
        return self.model._doubt(self._forward(theta))

    def _kl(self, theta: Array, truth: Array) -> Array:
        return self.model._call("kl", self._forward(theta), self._forward(truth))

    def _kl_grad(self, theta: Array, truth: Array) -> Array:
        gradient = self.model._call("kl_grad", self._forward(theta), self._forward(truth))
        return (gradient[:, None, :] @ self._tangents(theta))[:, 0, :]

    def _context(self, theta: Array, data: Array, rows: Array) -> tuple[Array, Any]:
        return self.model._context(self._forward(theta), data, rows)

    def _excitation(self, theta: Array, data: Array) -> Array:
        return self.model._excitation(self._forward(theta), data) @ self._tangents(theta)[:, None]
