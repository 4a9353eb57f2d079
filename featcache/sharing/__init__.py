"""Passing a cache or a model on: `export`, `merge`, and a model's trace of its training."""
