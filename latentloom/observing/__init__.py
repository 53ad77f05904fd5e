"""Ways to see how a run is doing. None of them changes it."""
