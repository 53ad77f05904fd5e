"""Time the real training loop, if necessary on a real architecture with random weights."""
