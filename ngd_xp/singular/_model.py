"""The interface of a statistical model, and the defaults that complete a user's own.

A public method checks its arguments and calls the private one of the same name, which takes a flat
batch. Built-in models define the private ones. A user overrides the public ones, for one θ, so the
package reaches either kind through `_call`. Looking an override up on an instance gives it the same
checks, by way of `_Checked`. `super()` makes no such look-up, so it finds a method as written.
"""

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from .._backend import Array
from .._checks import as_count, as_generator
from ._arrays import EPS, Shape, as_array, as_examples, as_vectors, each, export, layout_of, picked
from ._differences import differentiate

_FORMULAS = ("score", "fisher", "kl", "kl_grad")
_OVERRIDABLE = frozenset({"sample", "log_prob", "quadrature", *_FORMULAS})


class Root(NamedTuple):
    """G = RᵀR. Factoring R in place of G keeps twice the digits."""

    R: Array  # (B, rows, dim)
    sizes: Array  # (B, dim): each column's error over the rounding unit, and at least its norm

    @classmethod
    def of(cls, R: Array) -> "Root":
        return cls(R, np.linalg.norm(R, axis=1))


class Model:
    """A family of distributions p(x; θ) over a flat θ. It holds no θ of its own.

    For a model of your own, subclass it, set `names`, and define `sample`, `log_prob` and
    `quadrature`. The other methods then follow, and you may override any with a formula. Yours are
    given one θ at a time, as float64 arrays, and may raise ValueError outside their domain.
    Their callers get the checks and the batches of a built-in model.

    Attributes
    ----------
    names : tuple of str
        The parameters, in the order of θ. `dim` is their number.
    event_shape : tuple of int
        The shape of one example, () by default. Data are (N, *event_shape), shared by a batch of
        θ, or (..., N, *event_shape).
    bounds : mapping
        From a name to the open interval (low, high) in which that parameter must lie.

    Examples
    --------
    >>> import numpy as np
    >>> class Coin(Model):
    ...     names, bounds = ("p",), {"p": (0, 1)}
    ...     def log_prob(self, theta, data):
    ...         return np.log(np.where(data, theta[0], 1 - theta[0]))
    ...     def quadrature(self, theta):
    ...         return [0, 1], [1 - theta[0], theta[0]]
    >>> Coin().fisher([0.2]).round(8)
    array([[6.25]])
    """

    names: tuple[str, ...]
    event_shape: Shape = ()
    bounds: Mapping[str, tuple[float, float]] = MappingProxyType({})

    def __init_subclass__(cls, **options: Any) -> None:
        """Refuse a new density that would inherit the formulas of another."""
        super().__init_subclass__(**options)
        if cls.log_prob is Model.log_prob:
            return
        if cls._log_prob is not Model._log_prob:
            raise TypeError(
                f"{cls.__name__} overrides log_prob of a built-in model, whose score, G, KL and "
                "samples would not follow. Subclass Model, and call the built-in one from it."
            )
        for name in _FORMULAS:
            owner = next(base for base in cls.__mro__ if name in vars(base))
            density = getattr(owner, "log_prob", Model.log_prob)
            if density not in (Model.log_prob, cls.log_prob) and (
                getattr(cls, name) is not getattr(Model, name)
            ):
                raise TypeError(
                    f"{cls.__name__} overrides log_prob, but inherits {owner.__name__}'s {name}. "
                    f"Define {name} too. Write `{name} = Model.{name}` for the default, or "
                    f"`{name} = {owner.__name__}.{name}` if that formula still holds."
                )

    if not TYPE_CHECKING:  # a type checker would take it to mean that every attribute exists

        def __getattribute__(self, name: str) -> Any:
            if name in _OVERRIDABLE and self._overrides(name):
                return getattr(_Checked(self), name)
            return super().__getattribute__(name)

    @property
    def dim(self) -> int:
        """The number of parameters."""
        return len(self.names)

    def sample(self, theta: Any, n: int, rng: Any = None) -> Array:
        """`n` examples for each θ, (..., n, *event_shape). `rng` is a seed or a Generator."""
        theta, batch = self._checked("theta", theta)
        data = self._sample(theta, as_count("n", n), as_generator(rng))
        return export("The sample", data, *batch)

    def log_prob(self, theta: Any, data: Any) -> Array:
        """log p(x; θ) for each example, (..., N)."""
        return self._on_data("log_prob", theta, data)

    def score(self, theta: Any, data: Any) -> Array:
        """∂log p/∂θ for each example, (..., N, dim). By default, from differences of `log_prob`."""
        return self._on_data("score", theta, data)

    def fisher(self, theta: Any) -> Array:
        """G = E[score·scoreᵀ], the information in one example, (..., dim, dim)."""
        theta, batch = self._checked("theta", theta)
        with np.errstate(all="ignore"):
            return export("The Fisher matrix", self._fisher(theta), *batch)

    def kl(self, truth: Any, theta: Any) -> Array:
        """KL(p(truth) ‖ p(θ)), (...). `truth` is one point, or one for each θ."""
        theta, truth, batch = self._checked_pair(theta, truth)
        with np.errstate(all="ignore"):
            return export("The divergence", self._kl(theta, truth), *batch)

    def kl_grad(self, truth: Any, theta: Any) -> Array:
        """The gradient of `kl` in θ, which is minus the mean score under the truth, (..., dim)."""
        theta, truth, batch = self._checked_pair(theta, truth)
        with np.errstate(all="ignore"):
            return export("The gradient", self._kl_grad(theta, truth), *batch)

    def quadrature(self, theta: Any) -> tuple[Any, Any]:
        """Points (M, *event_shape) and weights (M,) whose sums are means under p(θ).

        Define it in your own model, unless that defines `fisher`, `kl` and `kl_grad`.
        """
        self._lacks("quadrature(theta), or else fisher, kl and kl_grad")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with parameters {getattr(self, 'names', ())}>"

    def _lacks(self, what: str) -> NoReturn:
        raise NotImplementedError(f"For this call, {type(self).__name__} must define {what}.")

    def _checked(self, name: str, theta: Any) -> tuple[Array, Shape]:
        """θ as (B, dim), inside the domain, and the shape of its batch."""
        names = getattr(self, "names", None)
        if not names or isinstance(names, str) or not set(self.bounds) <= set(names):
            self._lacks("names, a tuple of strings that holds every key of its bounds")
        theta, batch = as_vectors(name, theta, names)
        try:
            self._check(theta)
        except ValueError:
            index, fault = next(iter(self._faults(theta).items()))
            where = layout_of(batch).locate(index)
            raise ValueError(f"{name}{where} is outside the model's domain: {fault}") from None
        return theta, batch

    def _checked_pair(self, theta: Any, truth: Any) -> tuple[Array, Array, Shape]:
        (theta, batch), (truth, other) = map(self._checked, ("theta", "truth"), (theta, truth))
        if other not in ((), batch):
            raise ValueError(
                f"truth must be one point, or have theta's batch shape {batch}; got {other}. Batch "
                "axes never broadcast."
            )
        return theta, np.broadcast_to(truth, theta.shape), batch

    def _examples(self, data: Any, batch: Shape) -> tuple[Array, Shape]:
        return as_examples(data, tuple(self.event_shape), batch)

    def _on_data(self, name: str, theta: Any, data: Any) -> Array:
        theta, batch = self._checked("theta", theta)
        data, rows = self._examples(data, batch)
        with np.errstate(all="ignore"):
            return export(name, getattr(self, f"_{name}")(theta, data), *batch, *rows, axes=2)

    def _check(self, theta: Array) -> None:
        """Raise a ValueError that names a parameter outside the domain."""
        for name, (low, high) in self.bounds.items():
            values = theta[:, self.names.index(name)]
            if (bad := ~((low < values) & (values < high))).any():
                raise ValueError(f"{name} must lie in ({low:g}, {high:g}), got {values[bad][0]:g}.")

    def _faults(self, theta: Array) -> dict[int, str]:
        """What is wrong with each member of the batch that is outside the domain."""
        faults = {}
        for i in range(len(theta)):
            try:
                self._check(theta[i : i + 1])
            except ValueError as error:
                faults[i] = str(error)
        return faults

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Model, name)

    def _written(self, name: str) -> Any:
        """The user's method, without the checks."""
        return super().__getattribute__(name)

    def _call(self, name: str, theta: Array, *rest: Any) -> Array:
        """The private method of this name, or the user's public one on each θ in turn."""
        if not self._overrides(name):
            return getattr(self, f"_{name}")(theta, *rest)
        method, what, dim = self._written(name), f"{type(self).__name__}.{name}", self.dim
        if name == "sample":
            return each(what, lambda one: method(one, *rest), (rest[0], *self.event_shape), theta)
        if name in ("kl", "kl_grad"):
            shape = () if name == "kl" else (dim,)
            return each(what, lambda one, truth: method(truth, one), shape, theta, *rest)
        rows = (dim,) if name == "fisher" else rest[0].shape[1:2]
        return each(what, method, rows if name == "log_prob" else (*rows, dim), theta, *rest)

    def _sample(self, theta: Array, n: int, rng: np.random.Generator) -> Array:
        self._lacks("sample(theta, n, rng)")

    def _log_prob(self, theta: Array, data: Array) -> Array:
        self._lacks("log_prob(theta, data)")

    def _differences(self, theta: Array, data: Array) -> tuple[Array, Array]:
        def log_prob(moved: Array) -> Array:
            self._check(moved[None])
            return self._call("log_prob", moved[None], data[None])[0]

        return differentiate("log_prob", log_prob, theta)

    def _score(self, theta: Array, data: Array) -> Array:
        shape = (data.shape[1], self.dim)
        return each("score", lambda *one: self._differences(*one)[0], shape, theta, data)

    def _rule(self, theta: Array) -> tuple[Array, Array]:
        """The user's quadrature for one θ, less the points that have no weight."""
        what = f"{type(self).__name__}.quadrature"
        rule = self._written("quadrature")(theta)
        points, weights = (as_array(f"The result of {what}", x) for x in rule)
        if weights.ndim != 1 or points.shape != (*weights.shape, *self.event_shape):
            raise TypeError(
                f"{what} must return points (M, *event_shape) and weights (M,); got {points.shape} "
                f"and {weights.shape}, and event_shape is {self.event_shape}."
            )
        if (weights < 0).any() or abs(weights.sum() - 1) > 1e-9:
            raise ValueError(
                f"The weights of {what} must not be negative, and must sum to 1; their sum is "
                f"{weights.sum():.12g}. Include the density in them, and cover its tails."
            )
        return points[None, weights > 0], weights[weights > 0]

    def _root(self, theta: Array) -> Root | None:
        """The weighted scores, or None for a model that has only G itself."""
        R, sizes = np.zeros((len(theta), self.dim, self.dim)), np.empty(theta.shape)
        for i, one in enumerate(theta):
            points, weights = self._rule(one.copy())
            if self._overrides("score"):
                scores, errors = self._call("score", one[None], points)[0], 0.0
            else:
                scores, errors = self._differences(one, points[0])
            R[i, : len(weights)] = np.linalg.qr(np.sqrt(weights)[:, None] * scores, mode="r")
            sizes[i] = np.sqrt(weights @ (np.abs(scores) + errors / EPS) ** 2)
        return Root(R, sizes)

    def _fisher(self, theta: Array) -> Array:
        root = self._root(theta)
        assert root is not None
        return root.R.mT @ root.R

    def _factored(self, theta: Array) -> Root | None:
        return None if self._overrides("fisher") else self._root(theta)

    def _information(self, theta: Array) -> tuple[Array, Array]:
        """G, and the size of the terms of its diagonal, as `factor_dense` takes them."""
        if (root := self._factored(theta)) is None:
            G = self._call("fisher", theta)
            return G, np.linalg.diagonal(G)
        return root.R.mT @ root.R, root.sizes * np.linalg.norm(root.R, axis=1)

    def _doubt(self, theta: Array) -> tuple[Array, str]:
        """The relative error, (B,), that a chart's rounding leaves in a bound, and its cause."""
        return np.zeros(len(theta)), ""

    def _mean(self, name: str, theta: Array, truth: Array) -> Array:
        """The mean under the truth of `name` at θ, less that of log_prob at the truth."""
        points, weights = self._rule(truth)
        own = self._call(name, truth[None], points)[0] if name == "log_prob" else 0.0
        return weights @ (self._call(name, theta[None], points)[0] - own)

    def _kl(self, theta: Array, truth: Array) -> Array:
        mean = functools.partial(self._mean, "log_prob")
        return np.maximum(-each("kl", mean, (), theta, truth), 0.0)

    def _kl_grad(self, theta: Array, truth: Array) -> Array:
        return -each("kl_grad", functools.partial(self._mean, "score"), (self.dim,), theta, truth)

    def _context(self, theta: Array, data: Array, rows: Array) -> tuple[Array, Any]:
        """The data that these rows' probabilities depend on, and where the rows lie in them."""
        return picked(data, rows), None

    def _excitation(self, theta: Array, data: Array) -> Array:
        """(B, N, j, dim): for each example, rows whose Gram matrix estimates G."""
        return self._call("score", theta, data)[:, :, None, :]


class _Checked(Model):
    """The public methods of `Model`, over a user's overrides."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def quadrature(self, theta: Any) -> tuple[Any, Any]:
        """Points (M, *event_shape) and weights (M,) whose sums are means under one p(θ)."""
        theta, batch = self._checked("theta", theta)
        if batch:
            raise ValueError(f"quadrature needs one theta, but got a batch of shape {batch}.")
        points, weights = self._model._written("quadrature")(theta[0].copy())
        return points, weights

    def _overrides(self, name: str) -> bool:
        return False

    def _checked(self, name: str, theta: Any) -> tuple[Array, Shape]:
        return self._model._checked(name, theta)

    def _on_data(self, name: str, theta: Any, data: Any) -> Array:
        theta, batch = self._checked("theta", theta)
        data, rows = self._model._examples(data, batch)
        with np.errstate(all="ignore"):
            values = self._model._call(name, theta, data)
        # An example may be impossible under a user's model.
        export(name, values[values != -np.inf] if name == "log_prob" else values, axes=0)
        return values.reshape((*batch, *rows, *values.shape[2:]))[()]

    def _sample(self, theta: Array, n: int, rng: np.random.Generator) -> Array:
        return self._model._call("sample", theta, n, rng)

    def _fisher(self, theta: Array) -> Array:
        return self._model._call("fisher", theta)

    def _kl(self, theta: Array, truth: Array) -> Array:
        return self._model._call("kl", theta, truth)

    def _kl_grad(self, theta: Array, truth: Array) -> Array:
        return self._model._call("kl_grad", theta, truth)


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be an instance of a subclass of ngd_xp.singular.Model; got {model!r}. For "
            "a network, pass PerceptronModel(net)."
        )
