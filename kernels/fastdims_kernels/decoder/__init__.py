"""The decoder's kernels. Their bundles of tensors are those of `fastdims.ops.decoder.bundles`."""
