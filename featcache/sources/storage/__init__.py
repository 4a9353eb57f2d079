"""Where the bytes of images are: folders, archives, Parquet and .npz files, and memory."""
