from typing import Any

from fastnorm._arrays.base import Library, Shape
from fastnorm._codes import DType

class View:
    obj: Any
    library: Library
    spelling: str
    dtype: DType
    float_type: DType
    itemsize: int
    shape: Shape
    strides: Shape
    pointer: int
    device: int
    native: bool
    writable: bool

class Operands:
    x: View
    def __init__(self, x: object, name: str) -> None: ...
    def accept(self, obj: object, name: str, *shapes: Shape) -> View: ...
    def accept_target(
        self, obj: object, name: str, shape: Shape, dtype: DType | None = None
    ) -> View: ...

def view(obj: object, name: str) -> View: ...
def share_elements(a: View, b: View) -> bool: ...
