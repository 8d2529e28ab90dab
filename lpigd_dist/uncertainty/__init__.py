"""What is done after a fit: profiles, posteriors and comparisons, with their workers, journals and files."""
