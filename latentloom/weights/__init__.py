"""Weight files and tensor names, read and written without a framework."""
