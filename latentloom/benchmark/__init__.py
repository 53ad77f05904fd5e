"""Time the real training loop, on a real architecture with random weights if need be."""
