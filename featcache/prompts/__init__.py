"""Prompt files, the sets of sentences made from them, and their embeddings."""
