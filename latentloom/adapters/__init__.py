"""Adapters and new tokens, without a framework: layer selection, weight changes and files."""
