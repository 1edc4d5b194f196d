"""The CPU back end."""

import os
import sys

# On macOS, PyTorch and fastnorm each bring LLVM's OpenMP, and the second copy to start would end
# the process.
if sys.platform == "darwin":
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "True")
