"""Pretrained models: finding them, and what each family knows without a framework."""
