"""What follows from an answer: its errors, its intervals and its predictions."""
