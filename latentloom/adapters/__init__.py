"""Adapters and new tokens without a framework: which layers, what they change, their files."""
