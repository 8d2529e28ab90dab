"""Fits of problems drawn at random, and a judge of whether `converged` was true."""
