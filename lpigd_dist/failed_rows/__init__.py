"""Rows at which the oracle fails: naming them in the error, or fitting without them."""
