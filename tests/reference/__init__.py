"""Slow, plain answers for the tests to compare with. Nothing here imports the library."""
