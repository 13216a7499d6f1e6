"""LAPACK on large matrices, in calls short enough for Ctrl-C to be seen."""

import numpy as np

from ngd_xp_kernels import rules

from ._portable import Array

_TILE = 2048  # no call does much more than this cubed, which takes a fraction of a second


def _tiled_cholesky(A: Array) -> Array:
    """Factor one large matrix in place, in steps between which Ctrl-C can stop it."""
    from scipy.linalg import solve_triangular

    tiles = [slice(at, at + _TILE) for at in range(0, len(A), _TILE)]
    for done, j in enumerate(tiles):
        for i in tiles[done:]:
            for k in tiles[:done]:
                A[i, j] -= A[i, k] @ A[j, k].T
            if i == j:
                A[j, j] = np.linalg.cholesky(A[j, j])
            else:
                A[i, j] = solve_triangular(A[j, j], A[i, j].T, lower=True, check_finite=False).T
                A[j, i] = 0
    return A


def cholesky(A: Array) -> tuple[Array, Array]:
    """As `Backend.cholesky`. It uses NumPy's LAPACK, as SciPy's thread pool would fight NumPy's."""
    if len(A) > 1 and len(A) * A.shape[-1] ** 3 > _TILE**3:
        return _by_halves(A)
    try:
        L = _tiled_cholesky(A[0])[None] if A.shape[-1] > _TILE and len(A) else np.linalg.cholesky(A)
    except np.linalg.LinAlgError:
        if len(A) == 1:
            return np.eye(A.shape[-1])[None], np.zeros(1, dtype=bool)
        return _by_halves(A)
    return L, L.diagonal(axis1=1, axis2=2).min(axis=1) ** 2 > rules.SMALLEST_PIVOT


def _by_halves(A: Array) -> tuple[Array, Array]:
    positive = []
    for half in np.array_split(A, 2):
        half[...], flags = cholesky(half)
        positive.append(flags)
    return A, np.concatenate(positive)


def substitute(L: Array, V: Array, transposed: bool) -> None:
    """Overwrite each row v of V with L⁻¹v or L⁻ᵀv."""
    from scipy.linalg import solve_triangular

    step = max(64, 2 * _TILE**3 // L.shape[-1] ** 2)
    for factor, rows in zip(L, V, strict=True):
        for some in np.split(rows, range(step, len(rows), step)):
            some[...] = solve_triangular(
                factor, some.T, trans=int(transposed), lower=True, check_finite=False
            ).T
