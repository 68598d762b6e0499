"""What writers and cover choosers share: the inputs, the models that were named, and one run of DIMS."""
