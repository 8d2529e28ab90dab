"""What a fit tells its user: progress, the result, the fitted values and the report."""
