"""From a file's bytes to the RGB square that the model sees."""
