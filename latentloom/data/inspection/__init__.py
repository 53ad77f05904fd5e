"""What `latentloom inspect` reports about a dataset, and the previews that it writes."""
