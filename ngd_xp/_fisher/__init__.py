"""From a network and its tables to the Fisher operator and its inverse."""

from ._build import cramer_rao_bound, fisher
from ._inverse import FisherInverse
from ._matrix import Fisher

__all__ = ["Fisher", "FisherInverse", "cramer_rao_bound", "fisher"]
