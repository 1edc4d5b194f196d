"""Keeps compiled kernels between runs, beside CuPy's own and under its settings."""

from __future__ import annotations

import hashlib
import os
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def kept_on_disk(key: object, make: Callable[[], bytes]) -> bytes:
    """What `make` returns. A damaged file or a folder that cannot be written only costs time."""
    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        return make()
    folder = Path(os.path.expanduser(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")))
    path = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.fastnorm"
    with suppress(OSError, zlib.error):
        return zlib.decompress(path.read_bytes())  # which checks the length and a checksum
    made = make()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as own:
            Path(own, path.name).write_bytes(zlib.compress(made))
            Path(own, path.name).replace(path)
    return made
