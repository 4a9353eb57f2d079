"""Data sets that a file describes: manifests, and split files in the format of CoOp."""
