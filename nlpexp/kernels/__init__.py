"""Numba kernels: loops over NumPy arrays that release the GIL. No module here imports torch."""
