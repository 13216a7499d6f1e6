"""Trajectories and learning curves of a Gaussian mixture."""

from typing import Any

from .. import singular
from ._common import Advance, Figure, Numbers
from ._plateaus import SINGULAR_LINE, Study, draw, measure


def run(quick: bool, advance: Advance) -> Numbers:
    logits = singular.GaussianMixture(2).logit_chart()

    def view(point: Any) -> Any:
        v, first, second = logits.to_model(point).T
        return second - first, v

    starts = [[0.5, -0.06, -0.04], [0.5, 1.9, 2.1], [0.8, -0.3, 0.1], [0.1, -0.2, 0.2]]
    study = Study(
        model=logits,
        truth=logits.from_model([0.3, -0.5, 1.0]),
        starts=logits.from_model(starts),
        view=view,
    )
    return measure(study, quick, advance)


def plot(numbers: Numbers, figure: Figure) -> None:
    paths = draw(numbers, figure, "separation u = w₂ − w₁", "weight v")
    paths.axvline(0, **SINGULAR_LINE)
    for weight in (0, 1):
        paths.axhline(weight, **SINGULAR_LINE)
