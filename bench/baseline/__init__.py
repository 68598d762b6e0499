"""The textbook model: the speed baseline, and in float64 the oracle of the tests."""
