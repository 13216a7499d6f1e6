"""Optimizers and rate schedules for `ngd_xp.train`.

An optimizer is an immutable pair of functions with explicit state::

    state = optimizer.init(net)
    net, state = optimizer.update(net, state, objective)

``objective(net)`` returns the mean loss, (...), and its gradient, (..., d), on the examples of this
update. The one that `train` passes remembers its last answer, so asking again for the same network
costs no pass over the data.
"""

from ._adam import Adam
from ._adaptive import AdaptiveNaturalGradient
from ._damped import DampedNaturalGradient
from ._descent import GradientDescent
from ._natural import NaturalGradient
from ._protocol import Needs, Optimizer
from ._schedules import inverse_time, search_then_converge

__all__ = [
    "Adam",
    "AdaptiveNaturalGradient",
    "DampedNaturalGradient",
    "GradientDescent",
    "NaturalGradient",
    "Needs",
    "Optimizer",
    "inverse_time",
    "search_then_converge",
]
