"""From folders of images to the arrays of one step."""
