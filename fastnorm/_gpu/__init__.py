"""The GPU back end. Importing this module needs neither CuPy nor a driver."""

from __future__ import annotations

from fastnorm._arrays.ndarrays import import_cupy


def is_available() -> bool:
    try:
        return bool(import_cupy().cuda.runtime.getDeviceCount())
    except (ImportError, RuntimeError):
        return False


def describe() -> str:
    """One line on the GPUs that CuPy can reach, or on why there are none."""
    try:
        cupy = import_cupy()
    except ImportError:
        return "unavailable: CuPy is not installed (extra cuda12 or cuda13)"
    runtime = cupy.cuda.runtime
    try:
        devices = [runtime.getDeviceProperties(i) for i in range(runtime.getDeviceCount())]
    except RuntimeError as error:
        return f"unavailable: CuPy {cupy.__version__} finds no device ({error})"
    names = ", ".join(f"{d['name'].decode()} (sm_{d['major']}{d['minor']})" for d in devices)
    return f"{names}, through CuPy {cupy.__version__}"
