"""Stand-ins for the calls into CuPy, so that the CUDA back end and its launch code run on a CPU."""

import contextlib
import sys
import threading
from unittest import mock

import array_api_compat as compat
import numpy as np
from scipy.linalg import lapack, solve_triangular

from ngd_xp._backend._cuda import CudaBackend
from ngd_xp_kernels.cuda import solver as gpu

_state = threading.local()

# The simulator polls its threads, so every barrier costs one interval.
sys.setswitchinterval(1e-4)


def memory(x):
    """The NumPy array behind an array-api-strict one."""
    return x._array


class StandIn(CudaBackend):
    """Like CuPy, it has a current device and a Cholesky factorisation that never raises."""

    @contextlib.contextmanager
    def scope(self):
        previous, _state.device = getattr(_state, "device", None), self.device
        try:
            yield
        finally:
            _state.device = previous

    def cast(self, x, dtype=None):
        """Nearly every operation passes through here."""
        assert getattr(_state, "device", None) == self.device, "a call ran outside its device"
        return super().cast(x, dtype)

    def contiguous(self, x):
        return x if memory(x).flags.c_contiguous else self.put(memory(x), x.dtype)

    def view(self, x):
        assert memory(x).flags.c_contiguous
        assert memory(x).dtype in (np.float64, np.int64)
        return memory(x)

    def empty(self, shape, dtype=None):
        """NaN shows any entry that a kernel reads, or returns, without having written it."""
        x = self.xp.empty(shape, dtype=dtype or self.xp.float64, device=self.device)
        memory(x)[...] = np.nan
        return x

    def kernels(self):
        return gpu, gpu.Launcher(self.empty, self.view, 0, 1)

    def vendor_cholesky(self, A):
        stack = memory(A).reshape(-1, *A.shape[-2:])
        return self.put(np.reshape([lapack.dpotrf(M, lower=True)[0] for M in stack], A.shape))

    def vendor_substitute(self, U, B, transposed):
        assert U.shape[:-2] == B.shape[:-2], "CuPy does not broadcast here"
        pairs = zip(*(memory(x).reshape(-1, *x.shape[-2:]) for x in (U, B)), strict=True)
        solved = [
            solve_triangular(*pair, trans=int(transposed), check_finite=False) for pair in pairs
        ]
        return self.put(np.reshape(solved, B.shape))


@contextlib.contextmanager
def installed(real_blocks=False):
    """Send array-api-strict arrays to the stand-in. Smaller blocks simulate much faster."""

    def backend_for(x):
        return StandIn(compat.array_namespace(x), x.device)

    threads, warp = (gpu._THREADS, gpu._WARP) if real_blocks else (12, 3)
    with (
        mock.patch("ngd_xp._backend._backend_for", backend_for),
        mock.patch.multiple(gpu, _THREADS=threads, _WARP=warp),
    ):
        yield
