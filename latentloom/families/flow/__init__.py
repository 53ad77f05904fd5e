"""Flow-matching transformers. Each family is one file here, and one in `model/families/flow`."""
