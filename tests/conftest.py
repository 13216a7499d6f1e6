"""One fixture runs a test on NumPy, and on a device that allows no hidden transfer."""

import importlib.util

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

LIBRARIES = ["numpy", "strict", *(["torch"] if importlib.util.find_spec("torch") else [])]


class Arrays:
    """Moves test data to an array library, and checks that results come back in it."""

    def __init__(self, name):
        self.name = name
        self.xp = strict if name == "strict" else importlib.import_module(name)
        self.device = strict.Device("device1") if name == "strict" else "cpu"
        self._type = type(self.put(np.zeros(1)))

    def put(self, x):
        if x is None:
            return None
        return self.xp.asarray(np.array(x, order="C"), device=self.device)

    def get(self, x):
        if isinstance(x, np.generic) and self.name == "numpy":
            return np.asarray(x)
        assert isinstance(x, self._type)
        assert str(x.device) == str(self.device)
        return x if self.name == "numpy" else np.from_dlpack(x, device="cpu")


def _refuse_transfer(self):
    raise AssertionError("a value left the device outside Backend.read")


@pytest.fixture(params=LIBRARIES)
def arrays(request, monkeypatch):
    library = Arrays(request.param)
    if library.name == "strict":
        for conversion in ("__bool__", "__float__", "__int__", "__index__"):
            monkeypatch.setattr(library._type, conversion, _refuse_transfer)
    with strict.ArrayAPIStrictFlags(boolean_indexing=False, data_dependent_shapes=False):
        yield library
