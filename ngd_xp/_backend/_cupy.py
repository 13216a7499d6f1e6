"""The calls into CuPy. It and numba-cuda are imported only once a CuPy array has arrived."""

import contextlib
import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from ._cuda import CudaBackend
from ._portable import Array


def _missing(what: str) -> ImportError:
    major = importlib.import_module("cupy").cuda.runtime.runtimeGetVersion() // 1000
    return ImportError(
        f'CuPy arrays need {what}. In a clone of ngd_xp, run: pip install ".[cu{major}]"'
    )


@functools.cache
def _load(name: str, needs: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise _missing(needs) from error


class CupyBackend(CudaBackend):
    def __hash__(self) -> int:
        return int(self.device.id)  # a CuPy device has no hash

    def __str__(self) -> str:
        return f"cupy on GPU {self.device.id}"

    def __reduce__(self) -> tuple[Any, ...]:
        return cupy_backend, (self.device.id,)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self.xp.cuda.Device(self.device.id)  # type: ignore[no-any-return]

    def read(self, x: Array) -> NDArray[Any]:
        return x.get()  # type: ignore[no-any-return]

    def contiguous(self, x: Array) -> Array:
        return x if x.flags.c_contiguous else x.copy(order="C")

    def erf(self, x: Array) -> Array:
        return _load("cupyx.scipy.special", "the CUDA libraries").erf(x)

    def erfc(self, x: Array) -> Array:
        return _load("cupyx.scipy.special", "the CUDA libraries").erfc(x)

    def kernels(self) -> tuple[ModuleType, Any]:
        gpu = _load("ngd_xp_kernels.cuda.solver", "numba-cuda")
        empty = functools.partial(self.xp.empty, dtype=self.xp.float64)
        return gpu, gpu.launcher(empty, self.xp.cuda.get_current_stream().ptr)

    def vendor_cholesky(self, A: Array) -> Array:
        # A caller's "raise" would wait for the device, and replace this library's own error.
        with _load("cupyx", "CuPy").errstate(linalg="ignore"):
            return self.xp.linalg.cholesky(A)

    def vendor_substitute(self, U: Array, B: Array, transposed: bool) -> Array:
        solve = _load("cupyx.scipy.linalg", "cuBLAS").solve_triangular
        return solve(U, B, trans="T" if transposed else "N", lower=False)


@functools.cache
def cupy_backend(device: int) -> CupyBackend:
    cupy = importlib.import_module("cupy")
    if not hasattr(cupy.ndarray, "mT"):
        raise _missing(f"CuPy 14 or later, not {cupy.__version__}")
    if importlib.util.find_spec("numba_cuda") is None:
        raise _missing("numba-cuda")
    _load("cupyx.scipy.linalg", "cuBLAS")  # now, since CuPy's own error would name no remedy
    _load("cupyx.cusolver", "cuSOLVER")
    return CupyBackend(importlib.import_module("array_api_compat.cupy"), cupy.cuda.Device(device))
