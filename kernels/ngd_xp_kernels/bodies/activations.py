"""The built-in activations at one point, with full relative accuracy in their tails."""

import math

from numba.extending import register_jitable

from ..spec import BIPOLAR, ERF, LOGISTIC, RELU, SOFTPLUS, TANH

_SQRT_HALF = math.sqrt(0.5)
_DENSITY = 1 / math.sqrt(2 * math.pi)


@register_jitable
def _tanh(h: float) -> tuple[float, float]:
    if abs(h) < 0.25:
        t = math.tanh(h)
        return t, 1 - t * t
    e = math.exp(-2 * abs(h))
    share = 1 / (1 + e)
    return math.copysign((1 - e) * share, h), 4 * e * share * share


@register_jitable
def activate(kind: int, h: float) -> tuple[float, float]:
    """Return φ(h) and φ′(h)."""
    if kind in (TANH, BIPOLAR):
        gain = 1.0 if kind == TANH else 0.5
        value, slope = _tanh(gain * h)
        return value, gain * slope
    if kind == RELU:
        return (h, 1.0) if h > 0 else (0.0, 0.0)
    if kind in (LOGISTIC, SOFTPLUS):
        e = math.exp(-abs(h))
        share = 1 / (1 + e)
        logistic = share if h > 0 else e * share
        if kind == LOGISTIC:
            return logistic, e * share * share
        return max(h, 0.0) + math.log1p(e), logistic
    density = _DENSITY * math.exp(-h * h / 2)
    if kind == ERF:
        return math.erf(h * _SQRT_HALF), 2 * density
    cdf = math.erfc(-h * _SQRT_HALF) / 2
    return h * cdf, cdf + h * density
