"""What is known of each image before it is encoded: path, hash, label, split and group."""
