"""DIMS (Li et al., 2020). Equation numbers in this package are the paper's."""
