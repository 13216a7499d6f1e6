"""Tools for a student network that learns from a teacher, with x ~ N(0, I)."""

from .._models import Angles, Reparametrized
from ._distance import parameter_error
from ._examples import draw, stream
from ._flow import flow
from ._integrate import FlowResult
from ._population import mean_field, population_loss

__all__ = [
    "Angles",
    "FlowResult",
    "Reparametrized",
    "draw",
    "flow",
    "mean_field",
    "parameter_error",
    "population_loss",
    "stream",
]
