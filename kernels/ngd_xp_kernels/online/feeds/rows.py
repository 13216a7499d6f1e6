"""The rows of a table, in a given order."""

from ...bodies.vectors import inlined
from ..examples import Examples, Work
from ..jobs import Floats, Lesson, Rows


@inlined
def scratch(lesson: Lesson, form: None, pool: Floats) -> tuple[int, Floats]:
    return 0, pool


@inlined
def supply(
    lesson: Lesson, form: None, source: Rows, own: int, work: Work, run: int, update: int
) -> Examples:
    table, at = min(run, len(source.x) - 1), (update - source.start) * lesson.size
    order = source.orders[min(run, len(source.orders) - 1)][at : at + lesson.size]
    for e in range(len(order)):
        work.rows[e] = order[e]
    return Examples(
        source.x[table], source.z[table], source.weights[table], work.rows[: len(order)]
    )


@inlined
def complete(
    lesson: Lesson, form: None, source: Rows, own: int, work: Work, run: int, update: int
) -> None:
    pass


@inlined
def tidy(lesson: Lesson, form: None, own: int, work: Work, memory: Floats, update: int) -> None:
    pass
