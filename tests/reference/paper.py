"""Sections 3 and 4 of Yang and Amari, "Natural Gradient Descent for Training Multi-Layer
Perceptrons", formula by formula. Numbers in parentheses are the paper's equations.

It needs m ≤ n independent weight vectors, one output and a smooth activation at moderate norms.
Units count from 0. Matrices are A = σ²G, except where a function takes `noise_std`. It shares no
integration code with `definition`, so each checks the other.

Where the printed text is wrong or ambiguous:

- (41) lacks the factor aᵢ, which is restored here.
- In (33) the first upper index belongs to u and the second to v.
- Ω₀ is the single sum of (34).
- In (48) the coefficient matrix is inverted once.
"""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
from scipy.integrate import quad

from tests.reference.activations import resolve


def _gaussian_mean(function):
    def integrand(x):
        return function(x) * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)

    return quad(integrand, -14, 14, points=range(-6, 7), epsabs=0, epsrel=1e-13, limit=200)[0]


def d1(w, b, activation="tanh"):
    """(24), for a weight vector of norm w."""
    derivative = resolve(activation).derivative
    return _gaussian_mean(lambda x: derivative(w * x + b) ** 2)


def d2(w, b, activation="tanh"):
    """(25), for a weight vector of norm w."""
    derivative = resolve(activation).derivative
    return _gaussian_mean(lambda x: derivative(w * x + b) ** 2 * x**2)


def _one_unit(w, b, activation):
    """Return d₁, d₂, I and uuᵀ for the weight vector w."""
    norm = np.linalg.norm(w)
    u = np.asarray(w) / norm
    return d1(norm, b, activation), d2(norm, b, activation), np.eye(len(u)), np.outer(u, u)


def lemma1(w, a, b, activation="tanh"):
    """(23): the block Aᵢᵢ of a unit with weight vector w and numbers a and b."""
    first, second, identity, uu = _one_unit(w, b, activation)
    return a**2 * (first * identity + (second - first) * uu)


def equation26(w, a, b, activation="tanh"):
    """(26): the inverse of the block Aᵢᵢ, which is not a block of the inverse of A."""
    first, second, identity, uu = _one_unit(w, b, activation)
    return (identity / first + (1 / second - 1 / first) * uu) / a**2


def equation28(w, b, activation="tanh", noise_std=1.0):
    """(28): G⁻¹ for a single perceptron whose threshold b is known."""
    return noise_std**2 * equation26(w, 1.0, b, activation)


def dual_basis(W):
    """(37): the unit directions U₁ and their duals V₁, both (n, m)."""
    U = np.asarray(W) / np.linalg.norm(W, axis=0)
    return U, U @ np.linalg.inv(U.T @ U)


def omega0(W):
    """(34): the projector off the span of the weight vectors."""
    U, V = dual_basis(W)
    return np.eye(len(U)) - U @ V.T


@dataclass(frozen=True, eq=False)
class Element:
    """The pair [a₀, A] of section 4.1. `*` is the product ⋆."""

    a0: float
    A: np.ndarray

    def __add__(self, other):
        return Element(self.a0 + other.a0, self.A + other.A)

    def __neg__(self):
        return Element(-self.a0, -self.A)

    def __sub__(self, other):
        return self + -other

    def __mul__(self, other):
        return Element(self.a0 * other.a0, self.A @ other.A)

    def inverse(self):
        return Element(1 / self.a0, np.linalg.inv(self.A))


def psi(W, element):
    """The map ψ of Lemma 4: a₀Ω₀ + Σ aᵢⱼ uᵢvⱼᵀ."""
    U, V = dual_basis(W)
    return element.a0 * omega0(W) + U @ element.A @ V.T


def psi_blocks(W, blocks):
    """Apply ψ to each entry of a 2-D array of `Element`, and join the results."""
    return np.block([[psi(W, element) for element in row] for row in blocks])


def lemma4(W, element):
    """(48): the inverse of ψ(element)."""
    return psi(W, element.inverse())


def _dual_coordinates(R, i, j, norm):
    """Return nodes (m, N) and weights (N,) for x′ ~ N(0, R), as in (39).

    x′ is a Cholesky factor times independent normals, ordered so that x′ᵢ and x′ⱼ depend on the
    leading ones alone. Those get a fine trapezoid rule. Every integrand is at most quadratic in
    the others, so the two nodes ±1 are exact for them.
    """
    leading = sorted({i, j})
    order = leading + [k for k in range(len(R)) if k not in leading]
    step = 0.2 / max(norm, 0.5)
    fine = step * np.arange(-np.ceil(9.5 / step), np.ceil(9.5 / step) + 1)
    axes = [fine if k in leading else np.array([-1.0, 1.0]) for k in order]
    z = np.reshape(np.meshgrid(*axes, indexing="ij"), (len(R), -1))
    density = np.exp(-(z * z).sum(axis=0) / 2)
    x = np.empty_like(z)
    x[order] = np.linalg.cholesky(R[np.ix_(order, order)]) @ z
    return x, density / density.sum()


Coefficients = namedtuple("Coefficients", ["c", "c_lk", "c_k", "c_tilde_k", "b", "b_tilde"])


def coefficients(W, b, activation="tanh"):
    """Return the expectations of Lemmas 2 and 3, without their factors of a.

    The fields are c[i, j] (35), c_lk[i, j, l, k] (36), c_k[i, j, k] (42), c_tilde_k[i, j, k] (43),
    b[i, j] (44) and b_tilde[i, j] (45).
    """
    phi = resolve(activation)
    U, _ = dual_basis(W)
    R, w = U.T @ U, np.linalg.norm(W, axis=0)
    m = len(w)
    out = Coefficients(*(np.empty((m,) * rank) for rank in (2, 4, 3, 3, 2, 2)))
    for i, j in np.ndindex(m, m):
        x, weights = _dual_coordinates(R, i, j, max(w[i], w[j]))
        hi, hj = w[i] * x[i] + b[i], w[j] * x[j] + b[j]
        slopes = weights * phi.derivative(hi) * phi.derivative(hj)
        out.c[i, j] = slopes.sum()
        out.c_lk[i, j] = (slopes * (np.linalg.inv(R) @ x)) @ x.T
        out.c_k[i, j] = x @ (weights * phi.derivative(hi) * phi.value(hj))
        out.c_tilde_k[i, j] = x @ slopes
        out.b[i, j] = (weights * phi.value(hi) * phi.value(hj)).sum()
        out.b_tilde[i, j] = (weights * phi.value(hi) * phi.derivative(hj)).sum()
    return out


def weight_elements(W, a, b, activation="tanh"):
    """Return the blocks (33) as an (m, m) array of `Element`."""
    terms = coefficients(W, b, activation)
    blocks = np.empty(terms.c.shape, dtype=object)
    for i, j in np.ndindex(blocks.shape):
        blocks[i, j] = Element(a[i] * a[j] * terms.c[i, j], a[i] * a[j] * terms.c_lk[i, j])
    return blocks


def lemma2(W, a, b, i, j, activation="tanh"):
    """(33): the block Aᵢⱼ between two weight vectors."""
    return psi(W, weight_elements(W, a, b, activation)[i, j])


OtherBlocks = namedtuple("OtherBlocks", ["wa", "wb", "aa", "ab", "bb"])


def lemma3(W, a, b, activation="tanh"):
    """Return wa[i] (41) and wb[i] (43), each (n, m), and aa (44), ab (45) and bb (46)."""
    terms = coefficients(W, b, activation)
    _, V = dual_basis(W)
    return OtherBlocks(
        wa=np.einsum("i,ijk,nk->inj", a, terms.c_k, V),
        wb=np.einsum("i,j,ijk,nk->inj", a, a, terms.c_tilde_k, V),
        aa=terms.b,
        ab=terms.b_tilde * np.asarray(a),
        bb=np.outer(a, a) * terms.c,
    )


def equation20(W, a, b, activation="tanh"):
    """(20): the whole matrix A, from Lemma 1 on the diagonal and Lemmas 2 and 3 elsewhere."""
    W = np.asarray(W)
    blocks = weight_elements(W, a, b, activation)
    ww = [[psi(W, element) for element in row] for row in blocks]
    for i, row in enumerate(ww):
        row[i] = lemma1(W[:, i], a[i], b[i], activation)
    other = lemma3(W, a, b, activation)
    wa, wb = np.vstack(other.wa), np.vstack(other.wb)
    return np.block(
        [[np.block(ww), wa, wb], [wa.T, other.aa, other.ab], [wb.T, other.ab.T, other.bb]]
    )


def theorem1(W, a, b, i, j, activation="tanh"):
    """(50): the inverse of the block Aᵢⱼ."""
    terms = coefficients(W, b, activation)
    return lemma4(W, Element(terms.c[i, j], terms.c_lk[i, j])) / (a[i] * a[j])


def lemma6(blocks):
    """Invert a positive definite (k, k) array of `Element` by the recursive four-block formula.

    The lower left part is multiplied out. Transposing the upper right would also do, but the
    transpose of ψ([a₀, A]) has the coefficients R⁻¹AᵀR, not Aᵀ.
    """
    if len(blocks) == 1:
        return np.array([[blocks[0, 0].inverse()]])
    B12, B21, B22 = blocks[:-1, -1:], blocks[-1:, :-1], blocks[-1:, -1:]
    B11_inverse = lemma6(blocks[:-1, :-1])
    corner = lemma6(B22 - B21 @ B11_inverse @ B12)
    right, left = B11_inverse @ B12, B21 @ B11_inverse
    return np.block(
        [[B11_inverse + right @ corner @ left, -right @ corner], [-corner @ left, corner]]
    )


def theorem2(W, activation="tanh"):
    """(52): c₀ and c₁ with Tr A⁻¹ = c₀ + c₁n, for the committee machine (a = 1, b = 0)."""
    m = np.shape(W)[1]
    diagonal = lemma6(weight_elements(W, np.ones(m), np.zeros(m), activation)).diagonal()
    c1 = sum(element.a0 for element in diagonal)
    c0 = sum(np.trace(element.A) for element in diagonal) - c1 * m
    return c0, c1
