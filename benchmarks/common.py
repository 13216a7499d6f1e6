"""Timing that the benchmarks share."""

import os
import platform
import statistics
import time
from importlib.metadata import version
from pathlib import Path


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call, repeats):
    """The median over `repeats` calls, after one that warms the caches."""
    call()
    return statistics.median(seconds(call) for _ in range(repeats))


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "numba"))
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores; {libraries}"
