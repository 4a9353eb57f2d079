"""`adapt`: runs methods over draws, measures them, and saves what a paper needs."""
