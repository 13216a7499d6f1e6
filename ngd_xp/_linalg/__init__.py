"""Linear algebra that knows nothing of networks: a basis for a span, and two solvers."""

from ._axes import Axes
from ._cg import ConjugateGradients, Outcome
from ._factor import DOUBTFUL, SINGULAR, Factor, square_root
from ._power import greatest_eigenvalue, probe
from ._span import Basis, Span, span_of

__all__ = [
    "DOUBTFUL",
    "SINGULAR",
    "Axes",
    "Basis",
    "ConjugateGradients",
    "Factor",
    "Outcome",
    "Span",
    "greatest_eigenvalue",
    "probe",
    "span_of",
    "square_root",
]
