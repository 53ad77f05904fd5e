"""The studio: a web interface over the commands. docs/studio.md describes it."""
