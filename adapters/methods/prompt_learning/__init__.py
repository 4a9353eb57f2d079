"""Methods that learn words for the live text tower. The image features stay cached."""
