"""Reverse-mode differentiation, from a program to the programs of its training forward and its backward."""

from .derive import Derived, derive, has_gradient
from .marks import NoGradient

__all__ = ["Derived", "NoGradient", "derive", "has_gradient"]
