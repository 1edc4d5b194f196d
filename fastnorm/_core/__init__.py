"""The front end: `define` a norm over some arrays and run one pass of it.

`rescale` applies known statistics, and `run_series` serves groups, weights and windows.
It loads on first use, for the reason that _cpu/runtime.pyx gives.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastnorm._core.norm import Norm as Norm
    from fastnorm._core.norm import define as define
    from fastnorm._core.norm import rescale as rescale
    from fastnorm._core.norm import run_series as run_series
    from fastnorm._core.norm import scales_of as scales_of
    from fastnorm._core.norm import stretch_length as stretch_length
else:

    def _on_first_use(name):
        def load(*arguments, **options):
            function = globals()[name] = getattr(import_module("fastnorm._core.norm"), name)
            return function(*arguments, **options)

        return load

    define, rescale, scales_of = map(_on_first_use, ["define", "rescale", "scales_of"])
    run_series, stretch_length = map(_on_first_use, ["run_series", "stretch_length"])
