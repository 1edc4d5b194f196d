"""The public functions: signatures, types and docstrings. `_core` checks and runs each call."""
