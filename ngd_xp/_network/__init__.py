"""The network: the order of its parameters, its output and its gradient."""

from ._data import Data
from ._layout import Layout, Parts
from ._perceptron import Perceptron, check_network

__all__ = ["Data", "Layout", "Parts", "Perceptron", "check_network"]
