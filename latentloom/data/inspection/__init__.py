"""What `latentloom inspect` finds out about a dataset, and the pictures that it draws."""
