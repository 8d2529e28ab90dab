"""Fits in which some parameters have a value for each group. docs/groups.md describes the method."""
