"""From a fitted method to checked scores, and from scores to measures."""
