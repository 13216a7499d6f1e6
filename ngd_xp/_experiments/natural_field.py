"""Figure 2: the mean field v₂ of natural gradient descent."""

from ._common import Advance, Figure, Numbers
from ._fields import draw_field, field


def run(quick: bool, advance: Advance) -> Numbers:
    numbers = field(natural=True, quick=quick)
    advance(1)
    return numbers


def plot(numbers: Numbers, figure: Figure) -> None:
    draw_field(numbers, figure, natural=True)
