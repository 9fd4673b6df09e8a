"""Models and steps that the tests and the benchmarks share."""
