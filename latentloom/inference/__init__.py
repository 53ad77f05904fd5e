"""Generate pictures from a model or an export."""
