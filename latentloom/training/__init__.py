"""The checks before a run, and what each rank does during it."""
