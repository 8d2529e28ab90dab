"""Journal, result, progress and report."""
