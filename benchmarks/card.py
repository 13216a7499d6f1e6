"""Finds the CUDA card. It needs no package, as it runs before any is installed.

With no argument, it prints the extra of pyproject.toml that suits the card, and fails if there is
none. With a wheel, it installs that, and the extra too if there is a card.
"""

import ctypes
import os
import subprocess
import sys
from typing import NamedTuple

_MAJOR, _MINOR = 75, 76  # the driver's numbers for the two parts of the compute capability


class NoCardError(RuntimeError):
    def __init__(self, cause):
        super().__init__(
            f"This needs an NVIDIA card, and {cause}. Check nvidia-smi and CUDA_VISIBLE_DEVICES. "
            "With no card, `make test-simulator` checks the kernels and `make bench` times the CPU."
        )


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    cuda: tuple[int, int]  # the newest version that the driver runs

    @property
    def extra(self):
        """CUDA 13 needs a driver of its own, and a card from Turing on."""
        suited = "cu13" if self.cuda >= (13, 0) and self.capability >= (7, 5) else "cu12"
        return chosen if (chosen := os.environ.get("CUDA")) in ("cu12", "cu13") else suited


def find():
    """The first visible card, which is the one that CuPy takes."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        raise NoCardError("no CUDA driver is installed") from None

    def call(name, *arguments):
        if code := getattr(driver, name)(*arguments):
            raise NoCardError(f"the CUDA driver found none ({name} gave error {code})")

    def integer(name, *arguments):
        value = ctypes.c_int()
        call(name, ctypes.pointer(value), *arguments)
        return value.value

    call("cuInit", 0)
    device, name = integer("cuDeviceGet", 0), ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)
    capability = tuple(integer("cuDeviceGetAttribute", part, device) for part in (_MAJOR, _MINOR))
    return Card(name.value.decode(), capability, divmod(integer("cuDriverGetVersion") // 10, 100))


def requirement(wheel):
    """The wheel's own extra is used, so that an old commit gets the CuPy that it asks for."""
    try:
        return f"{wheel}[{find().extra}]"
    except NoCardError:
        return wheel


if __name__ == "__main__":
    if wheels := sys.argv[1:]:
        pip = [sys.executable, "-m", "pip", "install"]
        sys.exit(subprocess.call([*pip, *map(requirement, wheels)]))
    try:
        print(find().extra)
    except NoCardError as error:
        sys.exit(str(error))
