"""`fit` and `predict`: one method, saved to a file and used on new images."""
