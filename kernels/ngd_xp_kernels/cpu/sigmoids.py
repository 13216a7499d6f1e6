"""tanh and the logistic function with their slopes, over whole arrays on the CPU."""

import numpy as np
from numpy.typing import NDArray

from ..bodies import sigmoids
from .launch import Kernel, kernel, source_stamp

KINDS = sigmoids.KINDS


def _build(stamp: str) -> Kernel:
    @kernel
    def sigmoid(kind: int, h: NDArray[np.floating], slope: NDArray[np.floating]) -> None:
        """Overwrite h with the values."""
        _ = stamp  # in the key of the disk cache
        for at in range(h.shape[0]):
            h[at], slope[at] = sigmoids.sigmoid(kind, np.float64(h[at]))

    return sigmoid


sigmoid = _build(source_stamp())
