"""The experiments behind ``ngd-xp reproduce``.

Each module has a one-line docstring that names its figure, and two functions::

    numbers = run(quick, advance)  # plain lists and numbers; numbers["summary"] is what is printed
    plot(numbers, figure)          # on an empty matplotlib Figure

`advance` takes the share of the work that has just been done. Runs are seeded, and use the public
interface alone.
"""

import importlib
from types import ModuleType

# name: (module, rough seconds of a full run, which weight the progress bar)
EXPERIMENTS = {
    "figure1": ("ordinary_field", 1),
    "figure2": ("natural_field", 1),
    "figure3": ("schedules", 1),
    "figure4": ("single_unit", 40),
    "figure5": ("committee", 60),
    "mackey-glass": ("mackey_glass", 40),
    "xor": ("xor", 20),
    "iris": ("iris", 10),
    # The singular models of the slides.
    "cone": ("cone", 15),
    "mixture": ("mixture", 25),
    "plateau": ("plateau", 25),
    "separation": ("separation", 1),
    "generalisation": ("generalisation", 10),
    "overfitting": ("overfitting", 30),
}


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{EXPERIMENTS[name][0]}")
