"""SCAN's bootstrapping: a language model writes descriptions and contrastive sentences."""
