"""Many independent students of one teacher, each on its own stream of examples."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._train import train
from ..dynamics import parameter_error, stream
from ..optim import Optimizer


def checkpoints(first: int, last: int) -> np.ndarray:
    """Step counts after `first`, about ten a decade, with every 1, 2 and 5 among them."""
    marks = np.outer(10 ** np.arange(1, 7), [1, 1.3, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8]).round()
    return marks[(first < marks) & (marks <= last)].astype(int)


def follow(
    student: Any, teacher: Any, noise_std: float, optimizer: Optimizer, steps: Any, seed: Any
) -> Iterator[tuple[Any, np.ndarray]]:
    """The students and their parameter errors after each of these numbers of steps."""
    rng, state = np.random.default_rng(seed), None
    for rows in np.diff(steps, prepend=0):
        examples = stream(teacher, rows, noise_std, rng)
        result = train(
            student, examples, optimizer=optimizer, batch_size=1, state=state, progress=False
        )
        student, state = result.net, result.state
        yield student, parameter_error(student, teacher)


def rms(errors: np.ndarray) -> Any:
    return np.sqrt(np.mean(errors**2, axis=-1))
