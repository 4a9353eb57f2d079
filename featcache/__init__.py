"""Images and prompts in, one HDF5 file out; and the reader of that file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from featcache.errors import FeatcacheError
    from featcache.extraction.extract import extract
    from featcache.prompts.add import add_prompts
    from featcache.sharing.export import export
    from featcache.sharing.inspection import info, verify
    from featcache.sources.manifests import datasets
    from featcache.sources.tables import Columns
    from featcache.store.cache import Cache

# Loaded on first use, so that reading a cache never imports torch or open_clip.
_HOMES = {
    "Cache": "store.cache",
    "Columns": "sources.tables",
    "FeatcacheError": "errors",
    "add_prompts": "prompts.add",
    "datasets": "sources.manifests",
    "export": "sharing.export",
    "extract": "extraction.extract",
    "info": "sharing.inspection",
    "verify": "sharing.inspection",
}
__all__ = [
    "Cache",
    "Columns",
    "FeatcacheError",
    "add_prompts",
    "datasets",
    "export",
    "extract",
    "info",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'featcache' has no attribute {name!r}")
    return getattr(import_module(f"featcache.{_HOMES[name]}"), name)
