"""Neutral sentences around a prompt, so that a new token is not tied to a single sentence."""

TEMPLATES = {
    "object": (
        "a photo of {}",
        "a photo of a {}",
        "a picture of {}",
        "an image of the {}",
        "a snapshot of my {}",
        "a close view of {}",
        "a sharp photo of the {}",
        "a plain photo of one {}",
        "a photo showing {}",
        "a {}",
    ),
    "style": (
        "a picture in the style of {}",
        "a painting in the style of {}",
        "a drawing in the style of {}",
        "an illustration in {} style",
        "a scene in {} style",
        "artwork in the manner of {}",
        "a detail of a picture in {} style",
        "an image, {} style",
    ),
}
