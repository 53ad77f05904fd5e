"""Start the processes that import a framework, and keep the framework's output off the screen."""
