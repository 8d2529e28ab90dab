"""Losses, differences, optimisers and error control, as ask and tell. No I/O, clock or process."""
