"""From a network and its tables to the Fisher operator and its inverse."""

from ._inverse import FisherInverse
from ._matrix import Fisher, cramer_rao_bound, fisher

__all__ = ["Fisher", "FisherInverse", "cramer_rao_bound", "fisher"]
