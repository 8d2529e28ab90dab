"""`lpigd bench paper`: the paper's claims, measured."""
