from typing import Any

LARGE: float
MOST_RSTD: float

def doubts(mean: Any, rstd: Any) -> Any: ...
