"""The plateau of a perceptron whose two units start nearly equal."""

from typing import Any

import numpy as np

from .. import Perceptron, singular
from ._common import Advance, Figure, Numbers
from ._plateaus import SINGULAR_LINE, Study, draw, measure


def _view(theta: Any) -> Any:
    gap = np.linalg.norm(theta[..., :2] - theta[..., 2:4], axis=-1)
    return gap, theta[..., 4] + theta[..., 5]


def run(quick: bool, advance: Advance) -> Numbers:
    teacher = Perceptron(np.eye(2), a=[1.0, 1.0], activation="erf")
    study = Study(
        model=singular.PerceptronModel(teacher),
        truth=teacher.parameters,
        starts=[
            [w + gap, w - gap, w - gap, w + gap, a, a]
            for w, gap, a in ((0.3, 0.01, 0.5), (0.3, 0.1, 0.5), (0.6, 0.05, 1.3))
        ],
        view=_view,
        damping=1e-3,
    )
    return measure(study, quick, advance)


def plot(numbers: Numbers, figure: Figure) -> None:
    draw(numbers, figure, "‖w₁ − w₂‖", "a₁ + a₂").axvline(0, **SINGULAR_LINE)
