"""The pointer-generator: its loss, its top k and its dense distribution."""
