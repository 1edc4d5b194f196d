"""NumPy, CuPy, torch and DLPack, in and out. CuPy and torch are never imported unasked."""

from fastnorm._arrays.arithmetic import Arithmetic
from fastnorm._arrays.base import CPU, Library, Shape
from fastnorm._arrays.views import View, view

__all__ = ["CPU", "Arithmetic", "Library", "Shape", "View", "view"]
