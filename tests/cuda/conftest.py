import numpy as np
import pytest

from ngd_xp._backend import backend_of


@pytest.fixture
def reads(arrays, monkeypatch):
    """The size of each array that is read from the device."""
    sizes, kind = [], type(backend_of(arrays.put(0.0)))
    read = kind.read

    def counted(self, x):
        sizes.append(int(np.prod(x.shape)))
        return read(self, x)

    monkeypatch.setattr(kind, "read", counted)
    return sizes
