"""Trajectories and learning curves on the cone."""

import numpy as np

from .. import singular
from ._common import Advance, Figure, Numbers
from ._plateaus import SINGULAR_LINE, Study, draw, measure


def run(quick: bool, advance: Advance) -> Numbers:
    study = Study(
        model=singular.Cone(1.0, 1),
        truth=[1.0, 0.0],
        starts=[[1.0, np.pi - 0.1], [1.5, 2.4], [0.2, 1.8], [1.5, 1.4]],
        view=lambda theta: (theta[..., 1], theta[..., 0]),
        updates=4_000,
    )
    return measure(study, quick, advance)


def plot(numbers: Numbers, figure: Figure) -> None:
    draw(numbers, figure, "angle θ", "ξ").axhline(0, **SINGULAR_LINE)
