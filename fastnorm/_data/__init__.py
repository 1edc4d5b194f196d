"""Z-scores of data as people hold it. A call goes down through these layers:

    scores, standardize    the public functions, which check their options
    containers             finds the two layers below, and imports a library only for its object
    labels                 take labels off and put them back: `pandas`, `xarray`
    holders                hand plain arrays on: `dask`, `masked`
    plain                  NumPy, CuPy and torch arrays, on the kernels

A holder is a module with the `moments`, `zscore` and `rescale` of `plain`.
"""
