"""`extract`: finds which rows are missing, encodes them into parts, and assembles the cache."""
