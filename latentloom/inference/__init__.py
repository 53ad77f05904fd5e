"""Generate images from a model or an export."""
