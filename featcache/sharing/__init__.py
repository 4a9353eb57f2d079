"""What is done with a finished cache: describing, checking and copying it."""
