"""A bridge to PyTorch's `Linear`, activation, `Linear` blocks.

A block is a `torch.nn.Sequential` of those three, or any sequence of them. PyTorch is imported by
the first call, so this module imports without it.
"""

from collections.abc import Iterable
from typing import Any, Self

from ._activations import AnyActivation
from ._backend import NUMPY
from ._network import Parts, Perceptron, check_network

__all__ = ["InputMoments", "flatten", "gradient", "to_module", "to_perceptron", "unflatten"]

_MODULES = {
    "tanh": "Tanh",
    "logistic": "Sigmoid",
    "relu": "ReLU",
    "gelu": "GELU",
    "softplus": "Softplus",
    "linear": "Identity",
}


def _torch() -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ImportError('ngd_xp.torch needs PyTorch: pip install "ngd-xp[torch]"') from error
    return torch


def _checked(block: Any) -> list[Any]:
    torch = _torch()
    found = list(block) if isinstance(block, Iterable) else [block]
    linear = [isinstance(module, torch.nn.Linear) for module in found]
    if linear != [True, False, True] or not callable(found[1]):
        raise TypeError(
            "block must be a Sequential or a sequence of a Linear, an activation and a Linear; got "
            f"{', '.join(type(module).__name__ for module in found) or 'nothing'}. Pass those "
            "three as a tuple, and leave out any dropout."
        )
    first, _, second = found
    if first.out_features != second.in_features:
        raise ValueError(
            f"The first Linear has {first.out_features} outputs, but the second has "
            f"{second.in_features} inputs. A gated block is no one-hidden-layer network."
        )
    if first is second:
        raise ValueError("The block uses one Linear twice. A Perceptron has no tied weights.")
    return found


def _tensors(block: Any) -> dict[str, Any]:
    """The parts that the block has, in the order of its parameters."""
    first, _, second = _checked(block)
    parts = {"W": first.weight, "b": first.bias, "a": second.weight, "c": second.bias}
    return {name: part for name, part in parts.items() if part is not None}


def _trained(block: Any) -> dict[str, Any]:
    trained = {name: part for name, part in _tensors(block).items() if part.requires_grad}
    if not trained:
        raise ValueError("No parameter of the block requires a gradient. Call requires_grad_().")
    return trained


def _widened(x: Any) -> Any:
    return x.detach().to(_torch().promote_types(x.dtype, _torch().float32))


def _name_of(function: Any) -> str:
    """Libraries wrap the same functions in classes of their own, so the values decide."""
    torch = _torch()
    h = torch.linspace(-10, 10, 201, dtype=torch.float64).sinh()
    if not (isinstance(function, torch.nn.Module) and function.state_dict()):
        values = function(h.clone())
        for name, module in _MODULES.items():
            if values.shape == h.shape and torch.allclose(
                values.double(), getattr(torch.nn, module)()(h), rtol=1e-8, atol=1e-8
            ):
                return name
    raise ValueError(
        f"The block's activation, {function!r}, is none of {', '.join(_MODULES)}. Pass "
        "activation= with an ngd_xp.Activation, or with the name of one that is near enough."
    )


def to_perceptron(block: Any, *, activation: AnyActivation | None = None) -> Perceptron:
    """A copy of the block as a `Perceptron`, on tensors of the same device.

    Parameters that do not require a gradient are frozen, and half precision becomes float32. The
    activation is recognised by its values, unless `activation` is given.
    """
    modules = _checked(block)
    tensors, trained = _tensors(modules), _trained(modules)
    parts = {name: _widened(x.T if x.ndim == 2 else x) for name, x in tensors.items()}
    activation = _name_of(modules[1]) if activation is None else activation
    return Perceptron(**parts, activation=activation, frozen=tensors.keys() - trained.keys())


def to_module(net: Perceptron) -> Any:
    """A `torch.nn.Sequential` with a copy of one network's parts. Its output has p columns.

    Only the network's parameters require a gradient.
    """
    torch = _torch()
    check_network(net)
    if net.layout.batch:
        raise ValueError(f"net must be one network, but it is a batch of shape {net.layout.batch}.")
    if not isinstance(net.activation, str) or net.activation not in _MODULES:
        raise ValueError(
            f"PyTorch has no module for the activation {net.activation!r}. It has one for each of "
            f"{', '.join(_MODULES)}."
        )

    def parameter(name: str) -> Any:
        part = net.backend.gather(getattr(net.parts, name))[0, ...]
        part = torch.tensor(part) if net.backend is NUMPY else torch.from_dlpack(part)
        part = (part.T if name == "a" else part).clone(memory_format=torch.contiguous_format)
        return torch.nn.Parameter(part, requires_grad=name in net.layout.trained)

    def linear(weight: str, bias: str) -> Any:
        module = torch.nn.Linear(1, 1, bias=False, device="meta")  # which draws no random numbers
        module.weight = parameter(weight)
        module.bias = None if getattr(net, bias) is None else parameter(bias)
        module.out_features, module.in_features = module.weight.shape
        return module

    activation = getattr(torch.nn, _MODULES[net.activation])()
    return torch.nn.Sequential(linear("W", "b"), activation, linear("a", "c"))


def flatten(block: Any, tensors: Iterable[Any] | None = None) -> Any:
    """The block's parameters as one vector, ordered like ``to_perceptron(block).parameters``.

    `tensors` replaces them. It holds one of the same shape for each parameter that requires a
    gradient, in the block's order, as `torch.autograd.grad` returns.
    """
    trained = _trained(block)
    given = list(trained.values() if tensors is None else tensors)
    shapes = [tuple(x.shape) for x in trained.values()]
    found = [tuple(x.shape) if _torch().is_tensor(x) else type(x).__name__ for x in given]
    if found != shapes:
        raise ValueError(
            f"tensors must have the shapes {shapes}, of the parameters that require a gradient; "
            f"got {found}."
        )
    parts = {name: x.T if name == "a" else x for name, x in zip(trained, given, strict=True)}
    return _torch().cat([_widened(parts[name]).ravel() for name in Parts._fields if name in parts])


def gradient(block: Any) -> Any:
    """The gradients that ``backward`` has left on the block, as one vector in the flat order."""
    gradients = [part.grad for part in _trained(block).values()]
    if any(each is None for each in gradients):
        raise ValueError("A parameter of the block has no gradient yet. Call backward() first.")
    return flatten(block, gradients)


def unflatten(block: Any, flat: Any) -> list[Any]:
    """The inverse of `flatten`: a new tensor like each parameter that requires a gradient."""
    trained, flat = _trained(block), _torch().as_tensor(flat)
    sizes = {name: trained[name].numel() for name in Parts._fields if name in trained}
    if tuple(flat.shape) != (d := sum(sizes.values()),):
        raise ValueError(f"flat must have shape ({d},) for this block; got {tuple(flat.shape)}.")
    pieces = dict(zip(sizes, flat.detach().split(list(sizes.values())), strict=True))
    return [
        _torch()
        .empty_like(x)
        .copy_(pieces[name].reshape(x.T.shape).T if name == "a" else pieces[name].reshape(x.shape))
        for name, x in trained.items()
    ]


class InputMoments:
    """Gather the mean and covariance of a block's inputs, with a hook, inside a ``with`` statement.

    Every place on the leading axes counts as one input, padding too. The sums are in float64 on
    the inputs' device. Entering again adds to them.

    Attributes
    ----------
    count : int
        The number of inputs so far.
    """

    def __init__(self, block: Any) -> None:
        self._first, self.count = _checked(block)[0], 0
        self._hook: Any = None
        self._mean: Any = 0.0
        self._scatter: Any = 0.0

    def __enter__(self) -> Self:
        if self._hook is not None:
            raise RuntimeError("These moments are being gathered already. Enter them only once.")
        self._hook = self._first.register_forward_pre_hook(self._add, with_kwargs=True)
        return self

    def __exit__(self, *error: object) -> None:
        self._hook.remove()
        self._hook = None

    def _add(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = (args[0] if args else kwargs["input"]).detach()
        x = x.reshape(-1, x.shape[-1]).double()
        if rows := len(x):
            mean, share = x.mean(dim=0), rows / (self.count + rows)
            x, shift = x - mean, mean - self._mean
            self._scatter = self._scatter + x.T @ x + self.count * share * shift.outer(shift)
            self._mean, self.count = self._mean + share * shift, self.count + rows

    def _check(self) -> None:
        if not self.count:
            raise RuntimeError("The block has seen no input. Run it inside the with statement.")

    @property
    def mean(self) -> Any:
        """The mean, (n,)."""
        self._check()
        return self._mean.clone()

    @property
    def cov(self) -> Any:
        """The covariance, (n, n). It is divided by `count`, as the data's own matrix is."""
        self._check()
        return self._scatter / self.count
