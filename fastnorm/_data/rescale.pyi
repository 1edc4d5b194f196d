from typing import Any

from fastnorm._arrays import View
from fastnorm._data.options import Rescaling

def rescale(x: Any, mean: Any, std: Any, options: Rescaling, out: Any = None) -> Any: ...
def scales_of(std: Any, inverse: bool) -> View: ...
