"""Rows in, nodes and weights out. NumPy and SciPy only."""
