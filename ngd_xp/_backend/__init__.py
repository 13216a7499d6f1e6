"""The only code that knows the array library or imports a kernel."""

from typing import Any

import array_api_compat as compat
import numpy as np

from ngd_xp_kernels import rules

from ._numpy import NUMPY
from ._portable import Array, Backend

__all__ = ["NUMPY", "Array", "Backend", "backend_of", "rules"]


def backend_of(value: Any) -> Backend | None:
    """The back end that holds `value`, or None for numbers, lists and other host data."""
    if isinstance(value, np.ndarray):
        return NUMPY
    if isinstance(value, np.generic | float | int) or not compat.is_array_api_obj(value):
        return None
    return Backend(compat.array_namespace(value), compat.device(value))
