"""Few-shot methods on cached features: fitting them, comparing them and predicting with them.

The public names are in __init__.pyi. Each loads on first use, so `featcache --help` imports no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
