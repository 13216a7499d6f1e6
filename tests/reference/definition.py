"""One network f(x) = a·φ(Wᵀx + b) + c and its Fisher matrix, straight from the definition.

`W` is (n, m), `a` is (m,) or (m, p), `b` is (m,) and `c` is () or (p,). The parameters are ordered
w₁, …, w_m, a row by row, b, c. A part that is None, or is named in `frozen`, is not a parameter;
None stands for ones in `a` and zeros in `b` and `c`.
"""

from itertools import combinations_with_replacement

import numpy as np

from tests.reference.activations import resolve
from tests.reference.quadrature import pair_moments, unit_moments


def _filled(W, a, b, c):
    """Return the four parts in float64, with defaults filled in and an output axis on a and c."""
    W = np.asarray(W, dtype=float)
    m = W.shape[1]
    a = np.ones((m, 1)) if a is None else np.asarray(a, dtype=float).reshape(m, -1)
    b = np.zeros(m) if b is None else np.asarray(b, dtype=float).reshape(m)
    p = a.shape[1]
    c = np.zeros(p) if c is None else np.asarray(c, dtype=float).reshape(p)
    return W, a, b, c


def _trained(W, a, b, c, frozen):
    """Return the names of the parts that are parameters, in order."""
    parts = {"W": W, "a": a, "b": b, "c": c}
    if not set(frozen) <= set(parts):
        raise ValueError(f"frozen may name only W, a, b and c; got {frozen!r}")
    return [name for name, part in parts.items() if part is not None and name not in frozen]


def forward(W, a, b, c, x, activation="tanh"):
    """Return f(x) for x of shape (N, n): (N, p) if `a` is a matrix, and otherwise (N,)."""
    has_output_axis = np.ndim(a) == 2
    W, a, b, c = _filled(W, a, b, c)
    f = resolve(activation).value(np.asarray(x, dtype=float) @ W + b) @ a + c
    return f if has_output_axis else f[..., 0]


def jacobian(W, a, b, c, x, activation="tanh", *, frozen=()):
    """Return ∂f/∂θ for x of shape (N, n), as (N, p, d); p is 1 for a single output."""
    trained = _trained(W, a, b, c, frozen)
    W, a, b, c = _filled(W, a, b, c)
    phi = resolve(activation)
    x = np.atleast_2d(np.asarray(x, dtype=float))
    h = x @ W + b
    N, p = len(x), len(c)
    parts = {
        "W": np.einsum("ik,ti,tl->tkil", a, phi.derivative(h), x),
        "a": np.einsum("ti,kl->tkil", phi.value(h), np.eye(p)),
        "b": np.einsum("ik,ti->tki", a, phi.derivative(h)),
        "c": np.tile(np.eye(p), (N, 1, 1)),
    }
    columns = [parts[name].reshape(N, p, -1) for name in trained]
    return np.concatenate([np.empty((N, p, 0)), *columns], axis=-1)


def _polar(w):
    """Return the norm and direction of w in extended precision; any direction serves for 0."""
    w = w.astype(np.longdouble)
    norm = np.sqrt(w @ w)
    return norm, w / norm if norm else np.eye(1, len(w), dtype=np.longdouble)[0]


def _plane(w1, w2):
    """Return s, α, β and orthonormal e₁, e₂ with w1 = s e₁ and w2 = α e₁ + β e₂.

    Parallel vectors give β = 0 and e₂ = 0.
    """
    s, e1 = _polar(w1)
    alpha = e1 @ w2
    rest = w2 - alpha * e1
    rest -= (e1 @ rest) * e1  # at a small angle, rounding leaves a part along e₁
    beta, e2 = _polar(rest)
    if beta <= 4 * np.finfo(np.longdouble).eps * abs(alpha):
        beta, e2 = 0.0, np.zeros_like(e1)
    return s, alpha, beta, e1, e2


def _pair_block(phi, w1, b1, w2, b2):
    """Return E[g₁ g₂ᵀ], where a unit's features are g = (φ′(h) x, φ′(h), φ(h)).

    The part of x off the plane is independent of both h, with mean 0 and covariance I − PPᵀ.
    """
    s, alpha, beta, e1, e2 = _plane(w1, w2)
    M = pair_moments(phi, s, b1, alpha, beta, b2)[::-1, ::-1]  # φ′ before φ, as in g
    n = len(w1)
    P = np.stack([e1, e2], axis=1)
    times_x = np.stack([M[..., 1, 0], M[..., 0, 1]], axis=-1) @ P.T
    slopes = M[0, 0]
    times_zz = np.array([[slopes[2, 0], slopes[1, 1]], [slopes[1, 1], slopes[0, 2]]])
    times_xx = slopes[0, 0] * (np.eye(n) - P @ P.T) + P @ times_zz @ P.T
    return np.block([[times_xx, times_x[0].T], [times_x[:, 0], M[..., 0, 0]]])


def _feature_moments(phi, W, b):
    """Return the second moments of (g₁, …, g_m, 1): all units' features, then a constant."""
    n, m = W.shape
    K = np.ones((m * (n + 2) + 1,) * 2)
    unit = [slice(i * (n + 2), (i + 1) * (n + 2)) for i in range(m)]
    for i, j in combinations_with_replacement(range(m), 2):
        K[unit[i], unit[j]] = _pair_block(phi, W[:, i], b[i], W[:, j], b[j])
    for i in range(m):
        s, direction = _polar(W[:, i])
        M = unit_moments(phi, s, b[i])
        K[unit[i], -1] = [*(M[1, 1] * direction), M[1, 0], M[0, 0]]
    return np.triu(K) + np.triu(K, 1).T


def fisher(W, a=None, b=None, c=None, *, activation="tanh", frozen=(), noise_std=1.0):
    """Return the dense matrix E[Jᵀ Λ J] for x ~ N(0, I), where Λ = diag(noise_std⁻²).

    `activation` is a name or a (value, derivative, kinks) triple. Between its kinks it must be no
    sharper than tanh, and bend near 0 unless the weights are small.
    """
    trained = _trained(W, a, b, c, frozen)
    W, a, b, c = _filled(W, a, b, c)
    (n, m), p = W.shape, len(c)
    # Each column of J is one random feature times one fixed vector over the outputs.
    outputs = np.eye(p)
    parts = {
        "W": [(i * (n + 2) + k, a[i]) for i in range(m) for k in range(n)],
        "a": [(i * (n + 2) + n + 1, outputs[k]) for i in range(m) for k in range(p)],
        "b": [(i * (n + 2) + n, a[i]) for i in range(m)],
        "c": [(m * (n + 2), outputs[k]) for k in range(p)],
    }
    columns = [column for name in trained for column in parts[name]]
    features = np.array([feature for feature, _ in columns], dtype=int)
    vectors = np.reshape([vector for _, vector in columns], (-1, p))
    vectors = vectors / np.broadcast_to(np.asarray(noise_std, dtype=float), (p,))
    K = _feature_moments(resolve(activation), W, b)
    return K[np.ix_(features, features)] * (vectors @ vectors.T)
