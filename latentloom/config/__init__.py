"""Lazy configs: loading, overriding, checking and saving."""
