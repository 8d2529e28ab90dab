"""Fit a costly simulator to many measurements with few calls."""
