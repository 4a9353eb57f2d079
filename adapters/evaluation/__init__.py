"""`evaluate`: what a reviewer asks of a fitted model."""
