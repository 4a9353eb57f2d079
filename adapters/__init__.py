"""Few-shot methods, episodes, metrics and reports, on cached features."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adapters.contract import check_adapter
    from adapters.digits import demo
    from adapters.episodes.features import Features
    from adapters.episodes.task import Task
    from adapters.fitted.fit import fit
    from adapters.fitted.predict import predict
    from adapters.methods.base import Adapter, Needs
    from adapters.methods.registry import list_methods
    from adapters.sweep.adapt import adapt

# Loaded on first use, so that `featcache --help` never imports torch.
_HOMES = {
    "Adapter": "methods.base",
    "Features": "episodes.features",
    "Needs": "methods.base",
    "Task": "episodes.task",
    "adapt": "sweep.adapt",
    "check_adapter": "contract",
    "demo": "digits",
    "fit": "fitted.fit",
    "list_methods": "methods.registry",
    "predict": "fitted.predict",
}
__all__ = [
    "Adapter",
    "Features",
    "Needs",
    "Task",
    "adapt",
    "check_adapter",
    "demo",
    "fit",
    "list_methods",
    "predict",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'adapters' has no attribute {name!r}")
    return getattr(import_module(f"adapters.{_HOMES[name]}"), name)
