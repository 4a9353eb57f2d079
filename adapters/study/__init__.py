"""A study: methods run over draws, their statistics, and the folder that keeps them."""
