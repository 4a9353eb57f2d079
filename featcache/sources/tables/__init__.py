"""Files of rows and columns: their cells, the images that they name, and their labels."""
