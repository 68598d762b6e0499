"""Other repositories' models, for the tests and benchmarks of `fastdims.patch`."""
