"""The table that a command works on: the cache's, with `labels`, `target` and `where` applied."""
