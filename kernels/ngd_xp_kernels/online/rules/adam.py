"""Adam. Its numbers: β₁, β₂ and ε. Its memory: the gradient's mean, and then its mean square."""

import math

from ...bodies.vectors import inlined
from ..examples import Examples, Turn, Work, expand, move
from ..jobs import Lesson
from .descent import scratch

__all__ = ["scratch", "step"]


@inlined
def step(lesson: Lesson, own: int, work: Work, examples: Examples, turn: Turn) -> int:
    first, second, epsilon = turn.numbers[0], turn.numbers[1], turn.numbers[2]
    mean, square, step, t = turn.memory, turn.memory[lesson.d :], work.step, turn.update + 1.0
    over_first, over_second = 1 / (1 - first**t), 1 / (1 - second**t)
    expand(lesson, work, examples)
    for k in range(lesson.d):
        mean[k] = first * mean[k] + (1 - first) * step[k]
        square[k] = second * square[k] + (1 - second) * step[k] * step[k]
        step[k] = mean[k] * over_first / (math.sqrt(square[k] * over_second) + epsilon)
    return move(work, turn, step)
