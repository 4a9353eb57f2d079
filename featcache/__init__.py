"""Images and prompts in, one HDF5 file out; and the reader of that file.

The public names are in __init__.pyi. Each loads on first use, so reading a cache imports no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
