"""The loop of a fit: its objectives, its state, and the policy that decides what to do next."""
