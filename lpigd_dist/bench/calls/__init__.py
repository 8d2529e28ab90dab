"""Benchmarks of the calls that a fit makes, and of the accuracy that it claims."""
