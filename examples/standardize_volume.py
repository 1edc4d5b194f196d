"""Give a .npy array of any size zero mean and unit variance, in bounded memory. It needs Dask.

python examples/standardize_volume.py scan.npy standardized.npy [--channel-axis 0]
"""

from __future__ import annotations

import argparse
import math
import os
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
from dask.diagnostics import ProgressBar
from numpy.lib.format import open_memmap

import fastnorm


class NpyFile:
    """Maps the file anew for each chunk: one mapping would keep every page that it touched."""

    def __init__(self, path: Path) -> None:
        try:
            array = open_memmap(path, mode="r")
        except ValueError as error:
            raise ValueError(f"{path} is not a complete .npy file of numbers: {error}") from None
        self.path, self.is_fortran = path, np.isfortran(array)
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __getitem__(self, chunk: tuple[slice, ...]) -> np.ndarray:
        return np.asarray(open_memmap(self.path, mode="r")[chunk])

    def __setitem__(self, chunk: tuple[slice, ...], values: np.ndarray) -> None:
        open_memmap(self.path, mode="r+")[chunk] = values

    def chunks(self, limit: int) -> list[int]:
        """Unbroken stretches of the file, of at most `limit` values."""
        inner = [
            self.shape[:a] if self.is_fortran else self.shape[a + 1 :] for a in range(self.ndim)
        ]
        return [max(limit // max(math.prod(sizes), 1), 1) for sizes in inner]


def standardize(
    source: Path, target: Path, *, channel_axis: int | None, chunk_mb: float, overwrite: bool
) -> None:
    file = NpyFile(source)
    if not 0 < chunk_mb < math.inf:
        raise ValueError(f"--chunk-mb is {chunk_mb}; a positive size is needed")
    if channel_axis is not None and not -file.ndim <= channel_axis < file.ndim:
        raise ValueError(f"--channel-axis is {channel_axis}, but the shape is {file.shape}")
    check_target(source, target, overwrite)

    x = da.from_array(file, file.chunks(int(chunk_mb * 1e6 / file.dtype.itemsize)), name=False)
    axes = [axis for axis in range(x.ndim) if channel_axis not in (axis, axis - x.ndim)]
    found = fastnorm.moments(x, axis=axes, keepdims=True)
    if x.size and not np.isfinite(found.var).all():
        raise ValueError(f"{source} holds NaN or infinity, so it has no variance")
    y = fastnorm.standardize(x, found.mean, found.std())

    # The output gets its name only once it is whole.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".standardize-") as folder:
        partial = Path(folder, target.name)
        open_memmap(partial, "w+", y.dtype, y.shape, file.is_fortran)
        with partial.open("r+b") as written:
            # A full disk is an error here, but would be a crash in a write to the mapping.
            os.posix_fallocate(written.fileno(), 0, partial.stat().st_size)
            da.store(y, NpyFile(partial), lock=False)
            os.fsync(written.fileno())
        partial.replace(target)
    print(f"Wrote {target}: {y.dtype}, shape {y.shape}")


def check_target(source: Path, target: Path, overwrite: bool) -> None:
    if not target.parent.is_dir():
        raise ValueError(f"there is no folder {target.parent}")
    if target.exists():
        if target.samefile(source):
            raise ValueError(f"{target} is the input; name another output")
        if not target.is_file():
            raise ValueError(f"{target} is not a regular file; name another output")
        if not overwrite:
            raise ValueError(f"{target} exists; pass --overwrite to replace it")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path, help="a .npy file, which is only read")
    parser.add_argument("target", type=Path, help="the .npy file to write")
    parser.add_argument("--channel-axis", type=int, help="treat each index of this axis separately")
    parser.add_argument("--chunk-mb", type=float, default=32, help="size of a chunk (default: 32)")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing target")
    try:
        with ProgressBar():
            standardize(**vars(parser.parse_args()))
    except (OSError, TypeError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted; nothing was written\n")


if __name__ == "__main__":
    main()
