"""Modules over the fused ops, usable in any model."""
