"""Start the processes that hold a framework, and keep their noise off the screen."""
