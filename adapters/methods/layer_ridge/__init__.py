"""layer-ridge: ridge regression on every layer, with the text as its prior."""
