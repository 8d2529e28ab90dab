"""What the workers cost: the dispatch of empty calls, and scaling with calls that sleep."""
