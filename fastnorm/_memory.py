"""The limit on the memory that is kept for later NumPy outputs."""

from __future__ import annotations

import sys

from fastnorm import _checks
from fastnorm._arrays import outputs


def get_output_cache_limit() -> int:
    """The most bytes of freed NumPy outputs that are kept for reuse."""
    return outputs.get_limit()


def set_output_cache_limit(nbytes: int | None) -> None:
    """Keep at most `nbytes` of freed NumPy outputs, and release the rest now.

    Parameters
    ----------
    nbytes : int or None
        0 turns the reuse off, and None returns to the default of 512 MiB.

    Examples
    --------
    >>> fastnorm.set_output_cache_limit(None)
    >>> fastnorm.get_output_cache_limit() // 2**20
    512
    """
    limit = outputs.DEFAULT_LIMIT if nbytes is None else _checks.integer(nbytes, "nbytes")
    if limit < 0:
        raise ValueError(f"nbytes is {nbytes}, but must not be negative")
    outputs.set_limit(min(limit, sys.maxsize))
