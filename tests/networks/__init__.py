"""Well-known networks that tests and benchmarks share."""
