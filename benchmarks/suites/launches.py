"""What a call would launch on a card, and read from it. They are counted on Numba's simulator."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

from .harness import Timed

_ROOT = Path(__file__).parents[2]


@functools.cache
def _counts(case):
    # asv keeps the checkout that it built beside the environment.
    tree = Path(folder, "project") if (folder := os.environ.get("ASV_ENV_DIR")) else _ROOT
    if not (stand_in := tree / "tests/cuda/simulated.py").exists():
        raise NotImplementedError("this commit has no CUDA back end")
    command = [sys.executable, "-P", _ROOT / "benchmarks/launches.py", stand_in, case]
    printed = subprocess.check_output(command, env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"})
    return json.loads(printed)[case]


class Simulated:
    """Cases of `tests.cuda.costs`."""

    params = (["solve, batch", "solve", "conjugate gradients"],)
    param_names = ("case",)
    timeout = Timed.timeout

    def setup(self, case):
        self.counts = _counts(case)

    def track_launches(self, case):
        return self.counts["launches"]

    def track_reads(self, case):
        return self.counts["reads"]

    track_launches.unit, track_reads.unit = "launches", "reads"
