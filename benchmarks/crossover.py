"""The Schur kernel beside LAPACK, by the order of the core. It sets `_LAPACK_SIZE`."""

import numpy as np

from ngd_xp._backend import _lapack
from ngd_xp_kernels import cpu

from .common import machine, median_seconds


def compare(m, batch):
    size = m * (m + 2)
    root = np.random.default_rng(0).normal(size=(batch, size, 2 * size))
    A = root @ root.mT / (2 * size)
    repeats = 201 if batch == 1 else 15
    kernel = median_seconds(lambda: cpu.factor(A.copy(), m), repeats)
    lapack = median_seconds(lambda: _lapack.cholesky(A.copy()), repeats)
    print(f"{m:4}{size:7}{batch:7}{kernel / batch * 1e6:12.1f}{lapack / batch * 1e6:12.1f}")


if __name__ == "__main__":
    print(machine())
    print("   m  order  batch   kernel µs   LAPACK µs")
    for batch in (1, 1024):
        for m in (2, 3, 4, 5, 6, 7, 8, 10):
            compare(m, batch)
