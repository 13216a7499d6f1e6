"""The system (G + λI)δ = g that every method gets, and its population answer. tanh, float64."""

import itertools

import numpy as np
from scipy.linalg import cho_factor, cho_solve

import ngd_xp as ngd

from ..suites.harness import DAMPING


def problem(n, m):
    rng = np.random.default_rng(0)
    return ngd.Perceptron.random(n, m, rng=rng), rng.normal(size=(n + 2) * m)


def damp(G):
    """G + λI, in place. As G is symmetric, the result can be in the order that LAPACK takes."""
    G[np.diag_indices_from(G)] += DAMPING
    return G if G.flags.f_contiguous else G.T


def cholesky_solve(A, g):
    return cho_solve(cho_factor(A, lower=True, check_finite=False), g, check_finite=False)


def population_matrix(net):
    """E[JᵀJ] for x ~ N(0, I), by quadrature of the definition. It takes nothing from `fisher`.

    Units i and j see x only through its two coordinates z on their plane. The trapezoid rule in z
    converges geometrically, and is exact to rounding while the norms are below about 3.
    """
    W, a, b = net.W, net.a, net.b
    n, m = W.shape
    nodes, spacing = np.linspace(-9, 9, 201, retstep=True)
    z = np.stack(np.meshgrid(nodes, nodes)).reshape(2, -1)
    mass = np.exp(-np.sum(z * z, axis=0) / 2) * spacing**2 / (2 * np.pi)

    def jacobian(i, plane):
        """∂f/∂wᵢ on the plane, ∂f/∂aᵢ and ∂f/∂bᵢ, at each node."""
        value = np.tanh(W[:, i] @ plane @ z + b[i])
        slope = a[i] * (1 - value**2)
        return np.vstack([slope * z, value, slope])

    def places(i):
        return np.r_[i * n : (i + 1) * n, n * m + i, n * m + m + i]

    G = np.empty(((n + 2) * m,) * 2)
    for i, j in itertools.combinations_with_replacement(range(m), 2):
        plane = np.linalg.qr(W[:, [i, j]]).Q
        moments = (mass * jacobian(i, plane)) @ jacobian(j, plane).T
        lift = np.block([[plane, np.zeros((n, 2))], [np.zeros((2, 2)), np.eye(2)]])
        block = lift @ moments @ lift.T
        block[:n, :n] += moments[3, 3] * (np.eye(n) - plane @ plane.T)  # off the plane, E[xxᵀ] = I
        G[np.ix_(places(i), places(j))] = block
        G[np.ix_(places(j), places(i))] = block.T
    return G


def population_answer(net, g):
    return cholesky_solve(damp(population_matrix(net)), g)
