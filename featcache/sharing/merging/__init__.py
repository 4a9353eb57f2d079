"""`merge`: several caches into one, with no images and no encoder."""
