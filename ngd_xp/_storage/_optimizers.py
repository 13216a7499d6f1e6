"""The records of optimizers' states.

The strings here belong to the format. They stay as they are when a class or a field is renamed.
"""

from typing import Any

import numpy as np

from .._backend import NUMPY, backend_of
from .._train._result import Fit
from ..optim._adaptive import AdaptiveState
from ..optim._damped import DampedState
from ..optim._natural import NaturalState
from ._records import FLOATS, InconsistentError, Reader, Record, Writer, fields, require

# For each kind of record: its class, and the attribute that each of its keys holds.
STATES: dict[str, tuple[type[Any], dict[str, str]]] = {
    "natural": (NaturalState, {"updates": "made", "anchor": "anchor"}),
    "adaptive": (AdaptiveState, {"updates": "made", "inverse": "inverse", "cursor": "cursor"}),
    "damped": (
        DampedState,
        {
            "damping": "damping",
            "growth": "growth",
            "decay": "decay",
            "doubts": "doubts",
            "rises": "rises",
        },
    ),
}
_KINDS = {
    "NaturalGradient": "natural",
    "AdaptiveNaturalGradient": "adaptive",
    "DampedNaturalGradient": "damped",
}
_NUMBERS = {"float": float, "complex": complex}
_SEQUENCES = {"tuple": tuple, "list": list}


def write_value(writer: Writer, name: str, value: Any) -> Any:
    """None, a bool, an int or a str as itself, and anything else as {kind: contents}."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind in _NUMBERS.values():
        return {kind.__name__: repr(value)}  # JSON has no infinity
    if kind in _SEQUENCES.values():
        return {kind.__name__: [write_value(writer, f"{name}.{i}", x) for i, x in enumerate(value)]}
    if kind is dict:
        pairs = enumerate(value.items())
        return {"dict": [write_value(writer, f"{name}.{i}", x)["tuple"] for i, x in pairs]}
    for tag, (cls, keys) in STATES.items():
        if kind is cls:
            held = {key: getattr(value, attribute) for key, attribute in keys.items()}
            return {tag: {key: write_value(writer, f"{name}.{key}", x) for key, x in held.items()}}
    if kind is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind in "biufc":
            place = "array" if writer.backend is NUMPY else "host_array"
            return {place if kind is np.ndarray else "scalar": writer.add(name, value)}
    elif not isinstance(value, np.ndarray) and backend_of(value):
        return {"array": writer.add(name, value)}
    dtype = f" of dtype {value.dtype}" if kind is np.ndarray else ""
    raise TypeError(
        f"obj cannot be saved: its {name} is of class {kind.__name__}{dtype}. An optimizer's state "
        "may hold only None, numbers, strings, numeric arrays, and plain tuples, lists and dicts "
        "of them. Change the optimizer, or save dataclasses.replace(result, state=None)."
    )


def read_value(reader: Reader, record: Any) -> Any:
    if record is None or isinstance(record, int | str):
        return record
    if isinstance(record, dict) and len(record) == 1:
        ((tag, body),) = record.items()
        if tag in STATES:
            cls, keys = STATES[tag]
            values = fields(body, f"the {tag} state", **dict.fromkeys(keys, object))
            pairs = zip(keys.values(), values, strict=True)
            return cls(**{attribute: read_value(reader, x) for attribute, x in pairs})
        if tag in ("array", "host_array", "scalar"):
            array = reader.host(body)
            require(array.dtype.kind in "biufc", f"{body} is not numeric")
            require(tag != "scalar" or not array.ndim, f"{body} is not a scalar")
            return reader.put(array) if tag == "array" else array[()] if tag == "scalar" else array
        if tag in _SEQUENCES and isinstance(body, list):
            return _SEQUENCES[tag](read_value(reader, x) for x in body)
        if tag == "dict" and isinstance(body, list):
            items = [read_value(reader, {"tuple": pair}) for pair in body]
            return _converted(dict, items, record)
        if tag in _NUMBERS and isinstance(body, str):
            return _converted(_NUMBERS[tag], body, record)
    raise _unknown(record)


def _unknown(record: Any) -> InconsistentError:
    return InconsistentError(f"an optimizer's state cannot hold {record!r:.60}")


def _converted(kind: type[Any], contents: Any, record: Record) -> Any:
    try:
        return kind(contents)
    except (TypeError, ValueError):
        raise _unknown(record) from None


def check_built_in(reader: Reader, record: Any, fit: Fit, count: int, made: int) -> None:
    """Check the unread record of a built-in optimizer, for `count` networks and `made` updates."""
    what, d = f"the state of {fit.optimizer}", fit.parameters
    disagree = f"{what} does not have the run's {made} updates"
    if fit.optimizer == "GradientDescent":
        require((record == made and type(record) is int) or (record is None and not made), disagree)
        return
    require(fit.optimizer in _KINDS, f"the optimizer {fit.optimizer!r} is unknown")
    kind, peek = _KINDS[fit.optimizer], Reader(reader.unused, NUMPY)
    (body,) = fields(record, what, **{kind: dict})

    def array(value: Any, *shape: int, dtypes: tuple[str, ...] = ("float64",)) -> Any:
        (name,) = fields(value, f"an array in {what}", array=str)
        return peek.checked(name, shape, dtypes)

    if kind == "damped":
        for value in fields(
            body, what, damping=dict, growth=dict, decay=dict, doubts=dict, rises=dict
        ):
            require(not (array(value, count) < 0).any(), f"{what} has a negative number")
        return
    if kind == "natural":
        updates, anchor = fields(body, what, updates=int, anchor=dict | None)
        if made or anchor is not None:
            array(anchor, count, d, dtypes=FLOATS)
    else:
        updates, inverse, cursor = fields(body, what, updates=int, inverse=dict, cursor=int)
        array(inverse, count, d, d)
        require(cursor < d, f"{what} has a cursor past the last parameter")
    require(updates == made, disagree)
