"""Base models: finding them, and reading what their configs say."""
