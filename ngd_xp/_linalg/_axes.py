"""Coordinates in which a positive definite matrix and the identity are both diagonal."""

from typing import NamedTuple

from .._backend import Array
from ._factor import Factor


class Axes(NamedTuple):
    """Columns P with PᵀAP = I and PᵀP = diag(squares), for a stack of factored matrices A.

    These are A's eigenvectors, scaled. Made by rotating a factor, they meet the first equation
    however different A's diagonal entries are, and the second with rounding magnified by the
    square root of A's condition number. An eigendecomposition of A would lose the whole of it.
    """

    P: Array
    inverse: Array
    squares: Array

    @classmethod
    def of(cls, factor: Factor) -> "Axes":
        backend, xp = factor.backend, factor.backend.xp
        rotation = backend.decompose(xp.linalg.svd, factor.root)[2]
        P = factor.root @ rotation.mT
        inverse = rotation @ (factor.L.mT / factor.scale[:, None, :])
        return cls(P, inverse, backend.vecdot(P.mT, P.mT))
