"""What a run stores, and how it is resumed."""
