"""The Triton kernels behind `fastdims.ops`, and their launchers. Imports only torch and triton."""
