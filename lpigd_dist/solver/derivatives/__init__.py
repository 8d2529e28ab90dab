"""Derivatives in theta, from every call that can tell something about them."""
