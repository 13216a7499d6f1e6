"""MacKay's evidence rule for the decay of the weights. docs/mathematics.md gives its formula."""

from .._backend import Array, rules
from ._objective import Model, Table, flat

FIRST_DECAY = 0.1

_LEAST, _MOST = 1e-12, 1e6
# The rule takes the fitted hidden units as given, and so overfits small tables. Of the factors 1,
# 2, 3 and 5, the last did best on those tried. The limit on α/σ² keeps a weak signal alive.
_CAUTION, _MOST_PRECISION = 5.0, 20.0
_RISE, _FALL = 1.5, 4.0  # the most that α moves in a step
_RISES = 25  # after so many it only falls, or the fit and α could circle each other for ever


def guess_determined(net: Model, table: Table) -> Array:
    """γ with no work. It serves where rows far outnumber parameters, as α then matters little."""
    xp = net._backend.xp
    live = xp.sum(net._backend.cast(table.penalty > 0), axis=-1)
    return xp.minimum(0 * live + table.data.mass * net._layout.p, live) / 2


def reestimated(
    net: Model, table: Table, loss: Array, determined: Array, decay: Array, rises: Array
) -> tuple[Array, Array]:
    """The next α and count of its rises, given that the data determine so many parameters."""
    backend, xp, layout = net._backend, net._backend.xp, net._layout
    theta, mass = backend.cast(flat(net)), table.data.mass
    biases = sum(layout.sizes[part] for part in "bc" if part in layout.trained)
    # The biases are free, but those of idle units are not determined.
    weights = xp.maximum(determined - biases, determined / 2)
    energy = backend.at_least(backend.vecdot(table.penalty * theta, theta), 1e-300)
    wanted = backend.at_most(_CAUTION * weights / energy, _MOST_PRECISION)
    if table.loss == rules.SQUARED:
        spare = backend.at_least(mass * layout.p - determined, 1e-3)
        wanted = wanted * 2 * mass * backend.cast(loss) / spare
    ceiling = xp.where(rises < _RISES, decay * _RISE, decay)
    wanted = xp.minimum(xp.maximum(wanted, decay / _FALL), ceiling)
    wanted = backend.at_most(backend.at_least(wanted, _LEAST), _MOST)
    return wanted, rises + backend.cast(wanted > decay)
