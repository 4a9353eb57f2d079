"""The HDF5 files: the checked container, the cache inside it, and the parts it is made from."""
