"""The GPU benchmark's own code, with NumPy in CuPy's place."""

import numpy as np

from benchmarks import gpu


def test_report(capsys):
    waits = []
    gpu.report(np, lambda: waits.append(None), inputs=100, networks=3, wide=(9, 4))
    _, tall, wide, batch, _ = capsys.readouterr().out.splitlines()
    assert max(float(row.split()[-1]) for row in (tall, wide, batch)) < 1e-10
    assert len(waits) == 4 * 10  # after the warm-up and each repeat
