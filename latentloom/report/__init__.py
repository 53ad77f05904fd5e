"""A run on one HTML page that needs no other file, script or network."""
