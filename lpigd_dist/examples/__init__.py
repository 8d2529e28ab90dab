"""The demo, and the jobs that `lpigd init` writes."""
