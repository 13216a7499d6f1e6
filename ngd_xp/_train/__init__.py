"""The one training loop."""

from ._plan import Criterion, Plan
from ._result import Draws, Fit, State, TrainResult
from ._run import on_table
from ._train import train

__all__ = ["Criterion", "Draws", "Fit", "Plan", "State", "TrainResult", "on_table", "train"]
