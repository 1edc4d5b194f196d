"""The front end: `define` a norm over some arrays, and run one pass of it.

It loads on first use. A wheel's OpenMP runtime shares PyTorch's threads only if PyTorch was
imported before that.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastnorm._core.norm import Norm as Norm
    from fastnorm._core.norm import define as define
else:

    def define(*arguments, **options):
        global define
        from fastnorm._core.norm import define

        return define(*arguments, **options)
