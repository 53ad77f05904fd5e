"""What `latentloom inspect` finds out about a dataset, and the images that it draws."""
