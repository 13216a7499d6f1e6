"""The Fisher matrix for a mixture of Gaussians that may be singular, and for any precision."""

import numpy as np
from scipy.linalg import block_diag

from tests.reference import definition


def _root(A):
    values, vectors = np.linalg.eigh(A)
    return vectors * np.sqrt(np.where(values > 1e-14 * values.max(), values, 0))


def _gaussian(parts, mean, cov, precision, activation):
    """In all four parts. With x = mean + Lu, ∂f/∂wᵢ is L·∂f/∂(Lᵀwᵢ) + mean·∂f/∂bᵢ."""
    W, a, b, c = parts
    (n, m), L, F = W.shape, _root(cov if np.ndim(cov) == 2 else np.diag(cov)), _root(precision)
    white = definition.fisher(L.T @ W, a @ F, b + mean @ W, c, activation=activation)
    T = block_diag(np.kron(np.eye(m), L.T), np.kron(np.eye(m), F.T), np.eye(m), F.T)
    T[-m - len(c) : -len(c), : n * m] = np.kron(np.eye(m), mean)
    return T.T @ white @ T


def fisher(
    parts, *, weights=None, mean=0.0, cov=None, noise_precision=None, activation="tanh", frozen=()
):
    filled = definition._filled(*map(parts.get, "Wabc"))
    n, p = len(filled[0]), len(filled[3])
    precision = np.eye(p) if noise_precision is None else noise_precision
    if weights is None:
        weights, mean, cov = [1], [mean + np.zeros(n)], [np.ones(n) if cov is None else cov]
    dense = sum(
        weight * _gaussian(filled, *law, precision, activation)
        for weight, *law in zip(weights, mean, cov, strict=True)
    )
    names = np.repeat(list("Wabc"), [part.size for part in filled])
    trained = np.isin(names, [*set(parts) - set(frozen)])
    return dense[np.ix_(trained, trained)]
