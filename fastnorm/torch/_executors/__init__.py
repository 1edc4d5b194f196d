"""The three ways to run a `Spec`: `eager`, `operator` and `native`. `_routes.py` picks one.

Each has an `execute(spec, x, weight, bias, mask, running)`. It returns y, and the statistics that
have yet to be blended into the running ones, if there are any.
"""
