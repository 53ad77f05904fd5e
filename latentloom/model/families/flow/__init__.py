"""The networks of the flow-matching families. They run only on real PyTorch."""
