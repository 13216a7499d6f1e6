"""The coefficient tables of erf in closed form, many times quicker than their quadrature.

φ′ is a Gaussian, so as a weight it only tilts the law of a pair's inputs h, whose covariance is Σ.
All but T00 are elementary in Π = I + Σ. T00 is Plackett's integral of a bivariate density.
"""

import math

from ..bodies.closed import PEAK, erf_covariance, mild
from ..bodies.tables import from_series, store_symmetric
from ..bodies.vectors import called, inlined
from ..spec import GZ, T10, T20, T21, F, G
from .jobs import Floats


@inlined
def serves(s: Floats, b: Floats, with_values: bool) -> bool:
    """Whether `fill` is accurate. Only T00, which needs `with_values`, ever is not."""
    centred = gentle = True
    for i in range(len(s)):
        centred, gentle = centred and b[i] == 0, gentle and mild(s[i], b[i])
    return centred or gentle or not with_values


@called
def fill(s: Floats, b: Floats, rho: Floats, with_values: bool, T: Floats, moments: Floats) -> None:
    """The tables, and the moments that the core reads. Those of φ only `with_values`."""
    for i in range(len(s)):
        own = 1 + s[i] * s[i]
        moments[i, F] = math.erf(b[i] / math.sqrt(2 * own))
        moments[i, G] = PEAK / math.sqrt(own) * math.exp(-b[i] * b[i] / (2 * own))
        moments[i, GZ] = -s[i] * b[i] / own * moments[i, G]
        for j in range(i + 1):
            cosine, both, other = rho[i, j] if j < i else 1.0, s[i] * s[j], 1 + s[j] * s[j]
            q = both * cosine
            det = own + s[j] * s[j] + both * both * max((1 - cosine) * (1 + cosine), 0.0)
            over, root = 1 / det, math.sqrt(det)
            yi, yj = (other * b[i] - q * b[j]) * over, (own * b[j] - q * b[i]) * over
            t11 = 2 / math.pi / root * math.exp(-(b[i] * yi + b[j] * yj) / 2)
            t31 = s[i] * s[i] * (yi * yi - other * over) * t11
            t13 = s[j] * s[j] * (yj * yj - own * over) * t11
            ss, sd, dd = from_series(t31, both * (yi * yj + q * over) * t11, t13)
            T[T21, i, j], T[T21, j, i], t00 = -s[i] * yi * t11, -s[j] * yj * t11, 0.0
            if with_values:
                t = q / (math.sqrt(own * other) + root)
                t00 = erf_covariance(t, b[i] / math.sqrt(own), b[j] / math.sqrt(other))
                t00 += moments[i, F] * moments[j, F]
                for one, two, size, y in ((i, j, own, yj), (j, i, other, yi)):
                    T[T10, one, two] = moments[one, G] * math.erf(y * root / math.sqrt(2 * size))
                    T[T20, one, two] = -s[one] / size * (b[one] * T[T10, one, two] + q * t11)
            store_symmetric(T, i, j, t00, t11, ss, sd, dd)
