"""Every CUDA kernel compiles to PTX and a cubin, for the arguments that its launch code passes."""

import functools
import os
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

if not os.environ.get("CI"):
    pytest.importorskip("numba_cuda", reason="needs the ptx extra")

from cuda.bindings import nvjitlink
from numba import cuda, typeof

from ngd_xp_kernels.cuda import solver as gpu

KERNELS = ["_units", "_pairs", "_planes", "_assembly", "_substitution"]
KERNELS += ["_small_recursion", "_large_recursion", "_global_recursion"]


@pytest.fixture(scope="module")
def signatures():
    """What each kernel is launched with. float32 networks reach the kernels as float64."""
    found = {}

    class Recorder(gpu.Launcher):
        def run(self, kernel, blocks, threads, *arguments):
            found[kernel] = tuple(map(typeof, arguments))

    on = Recorder(np.zeros, np.asarray, 0, 1)
    shapes = [(9,), (2, 3), (2, 3), (2, 3, 3), (2, 3, 3)]
    gpu.coefficient_tables(on, 0, *map(np.zeros, shapes))
    shapes = [(2, 8, 3, 3), (2, 3, 13), (2, 3), (2, 3, 3), (2, 3, 1), (1,)]
    gpu.dense_core(on, *map(np.zeros, shapes), (0, 9, 12, -1), 15)
    for order in (gpu.SMALL_TILE, gpu.LARGE_TILE, gpu.LARGE_TILE + 1):
        gpu.factor(on, np.zeros((2, order, order)), 3)
    gpu.substitute(on, np.zeros((2, 3, 3)), np.zeros((2, 4, 3)), True)
    return found


def test_the_list_of_kernels_is_whole(signatures):
    defined = [x for x in vars(gpu).values() if isinstance(x, type(gpu._units))]
    kernels = {x for x in defined if not x.targetoptions.get("device")}
    assert kernels == set(signatures) == {getattr(gpu, name) for name in KERNELS}


@functools.cache
def ptx_of(kernel, signature):
    """For the older architecture. The newer one assembles the same PTX."""
    device = SimpleNamespace(compute_capability=(8, 0))
    # Compiling a helper asks for the current device, which would need a driver.
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device):
        return cuda.compile_ptx(kernel.py_func, signature, cc=(8, 0), device=False)[0]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", KERNELS)
def test_compiles_without_spills(signatures, name, architecture):
    ptx = ptx_of(getattr(gpu, name), signatures[getattr(gpu, name)])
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
    spills = re.findall(rb"(\d+) bytes spill", log)
    assert set(spills) == {b"0"}
    assert sum(map(int, re.findall(rb"(\d+) bytes smem", log))) <= 48 * 1024
