"""The data pipeline: from folders of images to the arrays of one training step."""
