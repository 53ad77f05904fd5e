"""What a run stores, and how it is picked up again."""
