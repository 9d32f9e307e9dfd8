"""The servers, callers and meters that the benchmarks share."""
