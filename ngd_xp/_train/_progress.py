"""A progress bar that is made, with its thread, only once it is due."""

import time
from typing import Any, Self

_QUIET_SECONDS = 2.0  # a shorter run shows no bar


class Progress:
    def __init__(self, wanted: bool | None, total: int | None, unit: str) -> None:
        self._options = {"total": total, "unit": unit, "unit_scale": unit != "epoch"}
        self._wanted = wanted is None or wanted
        self._due = time.monotonic() + (_QUIET_SECONDS if wanted is None else 0)
        self._count = 0
        self._bar: Any = None

    def advance(self, count: int) -> None:
        self._count += count
        if self._bar is not None:
            self._bar.update(count)
        elif self._wanted and time.monotonic() >= self._due:
            from tqdm import tqdm

            options: dict[str, Any] = self._options
            self._bar = tqdm(desc="training", initial=self._count, leave=False, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        if self._bar is not None:
            self._bar.close()
