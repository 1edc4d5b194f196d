"""Z-scores of data as people hold it. A call goes down through these layers:

    scores, standardize    the public functions, which check their options
    operands, keyed        have `_containers` take the labels off, and match them
    dask, chunks           hand plain arrays on, a chunk at a time
    plain                  NumPy, CuPy and torch arrays, on the kernels
    series                 groups, weights and windows, on kernels of their own
    anchors                moves and scales the float64 data that the kernels alone would get wrong

`dask` and `plain` are the holders: each has a `moments`, a `zscore` and a `rescale`.
"""
