"""The compiled loops of online learning, which are imported on first use."""

import functools
from types import ModuleType


@functools.cache
def online_kernels() -> ModuleType:
    from ngd_xp_kernels.cpu import online

    return online
