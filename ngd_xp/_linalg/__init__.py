"""Linear algebra that knows nothing of networks: a span, two solvers, and estimates."""

from ._axes import Axes
from ._cg import ConjugateGradients, Outcome
from ._estimates import Model, Probing
from ._extremes import extreme_pairs, random_start, search_width
from ._factor import DOUBTFUL, SINGULAR, Factor, square_root
from ._power import greatest_eigenvalue, probe
from ._span import Basis, Span, gram_of, span_of

__all__ = [
    "DOUBTFUL",
    "SINGULAR",
    "Axes",
    "Basis",
    "ConjugateGradients",
    "Factor",
    "Model",
    "Outcome",
    "Probing",
    "Span",
    "extreme_pairs",
    "gram_of",
    "greatest_eigenvalue",
    "probe",
    "random_start",
    "search_width",
    "span_of",
    "square_root",
]
