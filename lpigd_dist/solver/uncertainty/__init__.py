"""Profiles, posteriors and bands, on a surrogate in both the inputs and the parameters."""
