"""Singular models, straight from their definitions."""

import itertools

import mpmath as mp
import numpy as np
from scipy.linalg import toeplitz


def _deviations(rows):
    """√diag (JᵀJ)⁻¹ for rows of mpmath numbers."""
    J = mp.matrix(rows)
    inverse = (J.T * J) ** -1
    return np.array([float(mp.sqrt(inverse[i, i])) for i in range(J.cols)])


def _gradient(f, theta):
    h, value = mp.mpf(10) ** -45, f(*theta)
    moved = ([x + h * (i == j) for j, x in enumerate(theta)] for i in range(len(theta)))
    return [(f(*point) - value) / h for point in moved]


def mixture_deviations(theta, *, separation=False, reach=13, density=4):
    """√diag G⁻¹ for two components, in (v, w₁, w₂) or (w, u, v), with 90 digits."""
    with mp.workdps(90):
        theta, rows, peak = [mp.mpf(float(x)) for x in theta], [], mp.npdf(0)
        for i in range(-density * reach, density * reach + 1):

            def p(a, b, c, x=i / density):
                v, w1, w2 = (c, a - c * b, a + (1 - c) * b) if separation else (a, b, c)
                first, second = (mp.exp(-((x - w) ** 2) / 2) for w in (w1, w2))
                return peak * ((1 - v) * first + v * second)

            root = mp.sqrt(density * p(*theta))
            rows.append([slope / root for slope in _gradient(p, theta)])
        return _deviations(rows)


def population_deviations(z, theta):
    """The same for independent neurons of unit width and noise, in (v, x₁, x₂)."""
    with mp.workdps(90):
        theta, rows = [mp.mpf(float(x)) for x in theta], []
        for place in map(float, z):

            def f(v, x1, x2, z=place):
                return (1 - v) * mp.exp(-((z - x1) ** 2) / 2) + v * mp.exp(-((z - x2) ** 2) / 2)

            rows.append(_gradient(f, theta))
        return _deviations(rows)


def spectrum(theta, p, points=4096):
    z = np.exp(2j * np.pi * np.arange(points) / points)
    A, B = (1 - sum(c * z ** (i + 1) for i, c in enumerate(x)) for x in (theta[:p], theta[p:]))
    return np.abs(B / A) ** 2


def spectral_fisher(theta, p, points=4096):
    """(1/4π)∫∂log S·∂log Sᵀ."""
    z, slopes = np.exp(2j * np.pi * np.arange(points) / points), []
    for sign, part in ((2, theta[:p]), (-2, theta[p:])):
        polynomial = 1 - sum(c * z ** (i + 1) for i, c in enumerate(part))
        slopes += [sign * (z ** (i + 1) / polynomial).real for i in range(len(part))]
    return np.array(slopes) @ np.array(slopes).T / (2 * points)


def series_covariance(theta, p, steps):
    return toeplitz(np.fft.ifft(spectrum(np.asarray(theta), p)).real[:steps])


def firing(theta, n):
    """Each pattern's probability, and its products."""
    sets = [A for k in range(1, n + 1) for A in itertools.combinations(range(n), k)]
    patterns = list(itertools.product((0, 1), repeat=n))
    products = np.array([[all(x[i] for i in A) for A in sets] for x in patterns], dtype=float)
    weights = np.exp(products @ theta)
    return np.array(patterns), weights / weights.sum(), products


def erf_network(theta, teacher):
    """L, ∇L and G for erf units on two inputs, with θ = (w₁, …, w_m, v)."""

    def K(a, b):
        return 2 / np.pi * np.arcsin(a @ b / np.sqrt((1 + a @ a) * (1 + b @ b)))

    def scale(a, b):
        return 2 / np.pi / np.sqrt((1 + a @ a) * (1 + b @ b) - (a @ b) ** 2)

    def dK(a, b):
        return scale(a, b) * (b - (a @ b) * a / (1 + a @ a))

    def ddK(a, b):
        return scale(a, b) * np.linalg.inv(np.eye(2) + np.outer(a, a) + np.outer(b, b))

    m = len(theta) // 3
    own, true = (
        list(zip(np.reshape(x[: 2 * m], (m, 2)), x[2 * m :], strict=True)) for x in (theta, teacher)
    )
    both = own + [(w, -v) for w, v in true]
    loss = sum(u * v * K(a, b) for a, u in both for b, v in both) / 2
    by_w = [u * sum(v * dK(a, b) for b, v in both) for a, u in own]
    by_v = [sum(v * K(a, b) for b, v in both) for a, _ in own]
    ww = np.block([[u * v * ddK(a, b) for b, v in own] for a, u in own])
    wv = np.block([[u * dK(a, b)[:, None] for b, _ in own] for a, u in own])
    vv = np.array([[K(a, b) for b, _ in own] for a, _ in own])
    return loss, np.concatenate([*by_w, by_v]), np.block([[ww, wv], [wv.T, vv]])


def cone_grid(c, d, prior, reach=6.0, count=1201):
    """Points μ of the cone, for d = 1 or 2, and their prior masses. ξ avoids the kink of |ξ|."""
    turn = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    omega, shares = np.column_stack([np.cos(turn), np.sin(turn)]), np.full(48, 1 / 48)
    if d == 2:
        heights, weights = np.polynomial.legendre.leggauss(24)
        omega = np.array([[h, *(np.sqrt(1 - h * h) * w)] for h in heights for w in omega])
        shares = np.outer(weights / 2, shares).ravel()
    x, w = np.polynomial.legendre.leggauss(count // 20)
    xi, widths = reach / 2 * np.concatenate([x + 1, -x - 1]), reach / 2 * np.tile(w, 2)
    density = {
        "uniform": 1,
        "jeffreys": np.abs(xi) ** d,
        "smooth": np.exp(-(xi**2) / 2) / np.sqrt(2 * np.pi),
    }[prior]
    axes = np.column_stack([np.ones(len(omega)), c * omega]) / np.sqrt(1 + c * c)
    return (xi[:, None, None] * axes).reshape(-1, d + 2), np.outer(widths * density, shares).ravel()
