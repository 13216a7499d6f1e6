"""The one training loop."""

from ._result import TrainResult
from ._train import train

__all__ = ["TrainResult", "train"]
