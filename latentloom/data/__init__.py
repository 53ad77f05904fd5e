"""From folders of pictures to the arrays of one update."""
