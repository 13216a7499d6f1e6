"""What a CuPy user meets when a piece of the installation is missing."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

import ngd_xp as ngd
from ngd_xp._backend import _cupy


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
