"""One paper a file, beside the contract, the training loop and the search that they share."""
