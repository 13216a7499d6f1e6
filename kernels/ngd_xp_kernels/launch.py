"""Compile CPU kernels and spread them over threads.

Kernels are serial and release the GIL, and a pool lives for one call. Numba's own threading
layers would fight OpenBLAS for the cores, and each fails under either fork or threads.
"""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba

Kernel = Callable[..., None]

_THREADED_SECONDS = 2e-3  # a pool does not pay for less work than this
_SLICE_SECONDS = 0.05  # Python sees Ctrl-C only between slices


def source_stamp() -> str:
    """A hash of every kernel source. Numba's cache misses changes to a helper in another file."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def kernel(function: Kernel) -> Kernel:
    """Compile on first use, with a disk cache if any cache folder is writable."""
    compiled: Kernel
    try:
        compiled = numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:
        compiled = numba.njit(function, nogil=True, error_model="numpy")
    return compiled


def spread(run: Kernel, count: int, seconds_each: float, *arguments: Any) -> None:
    """Call ``run(start, stop, *arguments)`` on slices that cover ``range(count)``."""
    if count * seconds_each < _THREADED_SECONDS or count == 1:
        if count:
            run(0, count, *arguments)
        return
    run(0, 0, *arguments)  # compile in this thread, where Ctrl-C can stop it
    threads = numba.config.NUMBA_NUM_THREADS
    step = max(1, min(count // (4 * threads), int(_SLICE_SECONDS / seconds_each)))
    pool = ThreadPoolExecutor(threads)
    try:
        starts = range(0, count, step)
        for job in [pool.submit(run, at, min(at + step, count), *arguments) for at in starts]:
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)
