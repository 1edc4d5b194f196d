"""CuPy's own kernels, which the emulator does not run, done by NumPy through CuPy's hooks."""

import numpy as np

from tests.gpu.emulator.driver import on_device, on_host, thread


def install(cupy):
    def operand(value):
        if isinstance(value, np.ndarray):
            raise TypeError("a host array cannot be an operand on a device")
        if not isinstance(value, cupy.ndarray):
            return value
        assert value.dtype.isnative, "CuPy's kernels would misread swapped bytes"
        if value.size and value.data.device_id != thread.device:
            raise ValueError(f"the array is on device {value.device.id}, which is not current")
        return on_host(value)

    @np.errstate(all="ignore")  # A device raises no floating-point warnings.
    def elementwise(_, kernel, *arguments, out=None, **options):
        name = kernel.name.removeprefix("cupy_")
        inputs, (out, *_) = map(operand, arguments[: kernel.nin]), (*arguments[kernel.nin :], out)
        result = next(inputs) if name in ("copy", "fill") else getattr(np, name)(*inputs, **options)
        if out is None:
            return on_device(np.array(result))
        if getattr(result, "dtype", None) == np.float32 and out.dtype == np.float64:
            result = np.where(abs(result) < 2.0**-126, 0, result)  # CuPy compiles with -ftz=true.
        operand(out)[...] = result
        return out

    @np.errstate(all="ignore")
    def reduction(array, kernel, axis, dtype, out, keepdims):
        assert dtype is out is None
        function = getattr(np, kernel.name.removeprefix("cupy_"))
        return on_device(np.array(function(operand(array), axis, keepdims=keepdims)))

    def refuse(*_):
        raise TypeError("this would wait for the device unawares: `item` does so on purpose")

    cupy.ndarray.__cupy_override_elementwise_kernel__ = elementwise
    cupy.ndarray.__cupy_override_reduction_kernel__ = reduction
    cupy.ndarray.__bool__ = cupy.ndarray.__float__ = cupy.ndarray.__int__ = refuse
