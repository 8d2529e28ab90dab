"""What a run keeps of its calls, so that the next run need not make them again."""
