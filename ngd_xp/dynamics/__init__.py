"""Tools for a student network that learns from a teacher, with x ~ N(0, I)."""

from .._reparametrized import Angles, Reparametrized

__all__ = ["Angles", "Reparametrized"]
