"""Maps that bring inputs closer to N(0, I), the distribution that `ngd_xp.fisher` assumes.

Each is built from a table `x` of shape (N, n), is immutable, and is applied by calling it. The
online ones have an `update` that takes more rows and returns a new map.
"""

from ._gaussianizers import Gaussianizer, OnlineGaussianizer
from ._whiteners import OnlineWhitener, Whitener

__all__ = ["Gaussianizer", "OnlineGaussianizer", "OnlineWhitener", "Whitener"]
