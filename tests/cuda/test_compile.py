"""Every CUDA kernel compiles to PTX and a cubin, for the arguments that its launch code passes."""

import functools
import os
import re
from types import SimpleNamespace
from unittest import mock

import array_api_strict as strict
import numpy as np
import pytest

if not os.environ.get("CI"):
    pytest.importorskip("numba_cuda", reason="needs the ptx extra")

from cuda.bindings import nvjitlink
from numba import cuda, typeof

import ngd_xp as ngd
from ngd_xp._backend import backend_of
from ngd_xp_kernels.cuda import launch
from tests.cuda.simulated import StandIn, installed

TEAMS = ["survey", "_planes", "assemble", "damp", "respond", "factor", "sweep"]
THREADS = ["_pairs", "combine", "householder", "normal", "sweep"]
KERNELS = ["units", *(f"{x}_by_teams" for x in TEAMS), *(f"{x}_by_threads" for x in THREADS)]
# These take one unit, or a matrix of order 1.
RARE = [f"{task}_by_threads" for task in ("survey", "assemble", "damp", "respond", "factor")]


def launches():
    """Each kernel by name, with the types that the library launches it with. None of them runs."""
    found = {}

    def record(on, kernel, blocks, threads, *arguments, board=0):
        signature = tuple(map(typeof, on._viewed(arguments)))
        assert found.setdefault(kernel.py_func.__qualname__, (kernel, signature))[1] == signature
        assert 8 * board <= 48 * 1024

    def put(x):
        return strict.asarray(x, device=strict.Device("device1"))

    with (
        installed(real_blocks=True),
        mock.patch.object(launch.Launcher, "run", record),
        mock.patch.object(StandIn, "all_true", lambda self, flags: [True] * len(flags)),
        np.errstate(all="ignore"),
    ):
        for m, dtype in ((3, np.float64), (3, np.float32), (1, np.float64)):
            for n in (1, 5):
                net = ngd.Perceptron(put(np.ones((2, n, m), dtype)))
                ngd.fisher(net).solve(net.parameters, 0.1)
                ngd.fisher(net).inverse(0.1).sample(4)
            backend, A = backend_of(net.W), put(np.ones((2, m, m)))
            with backend.scope():
                backend.factor(A, A[:, 0, :], A[:, 0, 0], 0.0)
                backend.qr(A)
                ngd._fisher.White.of(net, A[0, 0, :1], ngd._checks.Pending(backend)).core()
    return found


@pytest.fixture(scope="module")
def signatures():
    return launches()


def test_the_list_of_kernels_is_whole(signatures):
    assert set(signatures) == {*KERNELS, *RARE}


@functools.cache
def ptx_of(kernel, signature):
    """For the older architecture. The newer one assembles the same PTX."""
    device = SimpleNamespace(compute_capability=(8, 0))
    # Compiling a helper asks for the current device, which would need a driver.
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device):
        return cuda.compile_ptx(kernel.py_func, signature, cc=(8, 0), device=False)[0]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", KERNELS + [pytest.param(x, marks=pytest.mark.slow) for x in RARE])
def test_compiles_without_spills(signatures, name, architecture):
    ptx = ptx_of(*signatures[name])
    assert ".entry" in ptx

    linker = nvjitlink.create(2, [f"-arch={architecture}", "-Xptxas=-v"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx.encode()), name)
        nvjitlink.complete(linker)
        assert nvjitlink.get_linked_cubin_size(linker) > 0
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    print(name, log.decode())
    spills = re.findall(rb"(\d+) bytes spill", log)
    assert set(spills) == {b"0"}
    assert sum(map(int, re.findall(rb"(\d+) bytes smem", log))) <= 48 * 1024
