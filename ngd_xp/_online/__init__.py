"""Engines that feed a compiled rule: a table's rows, their chunks, and drawn Gaussian examples."""

from ._rule import Rule, Runs, kind_of
from ._table import Reached, engine_for

__all__ = ["Reached", "Rule", "Runs", "engine_for", "kind_of"]
