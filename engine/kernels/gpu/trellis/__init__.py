"""Products with EXL3 weights. Each takes three kernels, since a transform spans 128 values.

The first scales and transforms the inputs, once for each matrix. The second multiplies them by the
levels, with the inputs split among programs if the rows are few. The last adds up the splits,
transforms and scales them, and does what the op does with its results.
"""
