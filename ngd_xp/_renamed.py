"""Modules that pickles of earlier releases name, and where their contents are now."""

import importlib
import sys

_MOVED = {"_reparametrized": "_models._reparametrized"}

for _old, _new in _MOVED.items():
    sys.modules[f"ngd_xp.{_old}"] = importlib.import_module(f"ngd_xp.{_new}")
