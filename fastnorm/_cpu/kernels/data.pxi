"""The kernels of fastnorm._data that are not norms. Their arithmetic is float64, or exact."""

include "rescale.pxi"
include "bytes.pxi"
