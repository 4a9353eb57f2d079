"""What is known of each image, and which images must stay together."""
