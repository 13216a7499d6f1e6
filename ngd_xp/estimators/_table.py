"""What scikit-learn's checks leave to do on the way in: masks, devices and weights."""

from typing import Any, NamedTuple

import numpy as np

from .._backend import NUMPY, Array, backend_of, sharded, shards
from .._checks import as_floats, check_unmasked
from .._network import Data

FLOATS = (np.float64, np.float32)


def on_host(name: str, value: Any) -> Any:
    """`value` in a form that scikit-learn converts truly."""
    check_unmasked(name, value)
    if sharded(value):
        return NUMPY.gather(shards().checked(name, value))
    boxed = isinstance(value, np.ndarray) and value.dtype == object and value.size
    if boxed and all(isinstance(entry, float | int) for entry in value.flat):
        return np.array(value.tolist())
    if (home := backend_of(value)) is None or home is NUMPY:
        return value
    try:
        return np.asarray(home.values(value))
    except (TypeError, ValueError, RuntimeError, BufferError):  # each library has its own
        raise TypeError(
            f"{name} is an array of {home}, but the estimators run on NumPy. Copy it to the host, "
            f'as with numpy.from_dlpack({name}, device="cpu"), or use ngd_xp.train on the device.'
        ) from None


class Table(NamedTuple):
    x: Array
    z: Array  # (N, p), or (N,) for a network whose output has no axis
    weights: Array = None

    @classmethod
    def weighted(cls, x: Array, z: Array, sample_weight: Any) -> "Table":
        """Without the rows of weight zero."""
        if sample_weight is None:
            return cls(x, z)
        name = "sample_weight"
        weights = NUMPY.cast(as_floats(name, on_host(name, sample_weight), NUMPY, np.float64))
        table = cls(x, z, weights if weights.ndim else np.full(len(x), weights))
        table.mass()  # checks the weights
        return table.take(table.weights > 0)

    def take(self, rows: Array) -> "Table":
        return Table(*(None if part is None else part[rows] for part in self))

    def mass(self) -> float:
        """How many rows it counts as."""
        if self.weights is None:
            return len(self.x)
        return float(Data(NUMPY, self.x[None], None).weighted(self.weights, (len(self.x),)).mass[0])

    def totals(self) -> Array:
        """The number of rows, and their weight."""
        return np.array([len(self.x), len(self.x) if self.weights is None else self.weights.sum()])
