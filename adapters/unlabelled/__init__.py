"""What is done with images that have no label: which to label next, and which stand in for a class."""
