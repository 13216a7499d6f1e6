"""What a CuPy user meets when something is missing, memory runs out, or a pickle moves."""

import copy
import pickle
import sys
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import ngd_xp as ngd
from ngd_xp._backend import _cupy, on_device
from ngd_xp._errors import TooLargeError


@pytest.fixture
def cupy(monkeypatch):
    """Just enough of CuPy, built for CUDA 12, for its arrays to be recognised."""
    module = ModuleType("cupy")
    module.__version__ = "13.6.0"
    module.ndarray = type("ndarray", (), {"device": SimpleNamespace(id=0)})
    module.cuda = SimpleNamespace(runtime=SimpleNamespace(runtimeGetVersion=lambda: 12090))
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


def test_an_old_cupy(cupy):
    with pytest.raises(
        ImportError, match=r'CuPy 14 or later, not 13.6.0.*pip install "\.\[cu12\]"'
    ):
        ngd.Perceptron(cupy.ndarray())


def test_no_numba_cuda(cupy, monkeypatch):
    cupy.ndarray.mT = None
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(ImportError, match=r'need numba-cuda.*pip install "\.\[cu12\]"'):
        ngd.Perceptron(cupy.ndarray())


def test_no_cublas(cupy, monkeypatch):
    cupy.ndarray.mT = None
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.linalg", None)
    _cupy._load.cache_clear()
    with pytest.raises(ImportError, match=r"need cuBLAS.*pip install"):
        ngd.Perceptron(cupy.ndarray())


@pytest.fixture
def devices(cupy, monkeypatch):
    """The stack of current devices, of a CuPy that has several and counts its pool's releases."""
    current, cupy.released = [0], []

    class Device:
        def __init__(self, number=None):
            self.id = current[-1] if number is None else number

        def __enter__(self):
            current.append(self.id)

        def __exit__(self, *failure):
            current.pop()

    pool = SimpleNamespace(free_all_blocks=lambda: cupy.released.append(current[-1]))
    cupy.cuda.Device, cupy.get_default_memory_pool = Device, lambda: pool
    monkeypatch.setattr(_cupy, "backend_on", lambda id: _cupy.CupyBackend(cupy, Device(id)))
    return current


def test_a_back_end_goes_where_cupy_puts_the_arrays(devices):
    """That is the current device for a pickle, and their own for a copy."""
    backend = _cupy.backend_on(1)
    devices.append(2)
    assert str(pickle.loads(pickle.dumps(backend))) == "cupy on GPU 2"
    assert str(_cupy.cupy_backend(1)) == "cupy on GPU 2"  # what a pickle of release 0.1.0 calls
    assert str(copy.deepcopy(backend)) == "cupy on GPU 1"


class OutOfMemoryError(MemoryError):
    pass


@pytest.mark.parametrize(
    "error",
    [
        OutOfMemoryError("Out of memory allocating 8 bytes"),
        RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"),
        RuntimeError("[2] Call to cuModuleLoad results in CUDA_ERROR_OUT_OF_MEMORY"),
    ],
    ids=["pool", "cuBLAS", "driver"],
)
def test_running_out_of_memory_names_the_device_and_frees_the_work(cupy, devices, error):
    net, held = SimpleNamespace(backend=_cupy.backend_on(1)), []

    @on_device
    def call(net, depth):
        work = np.zeros(1)
        held.append(weakref.ref(work))
        if depth:
            call(net, depth - 1)
        raise error

    with pytest.raises(MemoryError, match="GPU 1 ran out of memory") as caught:
        call(net, 1)
    assert str(caught.value) == str(error)
    assert len(caught.value.__notes__) == 1
    assert [work() for work in held] == [None, None]
    assert cupy.released[-1] == 1
    assert devices == [0]


def test_other_errors_pass_unchanged(cupy, devices):
    with pytest.raises(TooLargeError) as caught, _cupy.backend_on(1).scope():
        raise TooLargeError("too large")
    assert not hasattr(caught.value, "__notes__")
    assert not cupy.released
