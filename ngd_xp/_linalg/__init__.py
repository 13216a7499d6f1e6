"""Linear algebra that knows nothing of networks: a basis for a span, and a scaled Cholesky."""

from ._factor import Factor, square_root
from ._span import Basis, Span, normalise, span_of

__all__ = ["Basis", "Factor", "Span", "normalise", "span_of", "square_root"]
