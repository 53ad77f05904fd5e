"""Training from Python, and the run that it returns."""
