"""The kernels of the pointer-generator."""
