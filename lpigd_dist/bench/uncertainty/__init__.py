"""`lpigd bench uncertainty`: profiles beside MINOS, posteriors beside emcee, and how often the bands cover."""
