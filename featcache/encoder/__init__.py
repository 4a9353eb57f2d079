"""The model. Nothing outside this package runs open_clip."""
