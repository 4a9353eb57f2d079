"""How messages, progress and results look on a terminal. Only the command line imports this."""
