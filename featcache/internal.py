"""What `adapters` takes from featcache beyond its public names. Any release may change these.

The names are in internal.pyi. Each loads on first use, so `featcache --help` imports no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("featcache", __file__)
