"""Methods by name, and their options from text."""

import difflib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from importlib import import_module
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from adapters.methods.base import Adapter
from featcache.errors import FeatcacheError, first_fault, name_some

BUILT_IN = {
    "zero-shot": "zero_shot:ZeroShot",
    "linear-probe": "linear_probe:LinearProbe",
    "tcla": "tcla:Tcla",
    "simnl": "simnl:SimNL",
    "scan": "scan:Scan",
    "layer-ridge": "layer_ridge.method:LayerRidge",
    "tip-adapter": "tip_adapter:TipAdapter",
    "tip-adapter-f": "tip_adapter:TipAdapterF",
    "ape": "ape:Ape",
    "ape-t": "ape:ApeT",
    "proker": "proker:ProKeR",
    "gda": "gda:Gda",
    "clip-adapter": "clip_adapter:ClipAdapter",
    "taskres": "taskres:TaskRes",
    "graph-adapter": "graph_adapter:GraphAdapter",
    "ldc-pooled": "ldc:LdcPooled",
    "coop": "prompt_learning.coop:CoOp",
    "cocoop": "prompt_learning.cocoop:CoCoOp",
    "prograd": "prompt_learning.prograd:ProGrad",
    "biomedcoop": "prompt_learning.biomedcoop:BiomedCoOp",
    "tpt": "prompt_learning.tpt:Tpt",
}

MethodArgument = str | Adapter | type[Adapter]
Settings = Mapping[str, Mapping[str, Any]]


def built_in(name: str) -> type[Adapter]:
    if name not in BUILT_IN:
        close = difflib.get_close_matches(name, BUILT_IN, 2)
        hint = f"Did you mean {name_some(close)}?" if close else "`featcache methods` lists them."
        raise FeatcacheError(f"There is no method {name!r}. {hint}")
    module, _, attribute = BUILT_IN[name].partition(":")
    return getattr(import_module(f"adapters.methods.{module}"), attribute)


def list_methods() -> dict[str, type[Adapter]]:
    """Every built-in method, by name."""
    return {name: built_in(name) for name in BUILT_IN}


def name_of(kind: type[Adapter]) -> str:
    home = f"{kind.__module__}:{kind.__qualname__}"
    return next((n for n, h in BUILT_IN.items() if f"adapters.methods.{h}" == home), home)


@dataclass(frozen=True)
class Choice:
    """A method as it was asked for. `label` is its name in the results."""

    label: str
    name: str
    kind: type[Adapter]
    options: Mapping[str, Any]
    through_all: bool = False

    def create(self, defaults: Mapping[str, Any]) -> Adapter:
        """defaults: the data set's own settings, which the user's options override."""
        return configured(self.kind, {**defaults, **self.options})


def choose(
    arguments: Sequence[MethodArgument] | MethodArgument, settings: Settings
) -> list[Choice]:
    """Each is a name, `name+option=value`, `module:Class`, `all`, a class or an instance."""
    if isinstance(arguments, str):
        arguments = [name.strip() for name in arguments.split(",") if name.strip()]
    chosen: dict[str, Choice] = {}
    for argument in arguments if isinstance(arguments, Sequence) else [arguments]:
        if isinstance(argument, str) and argument.lower() == "all":
            cached = [name for name, kind in list_methods().items() if not kind.needs.text_tower]
            chosen = {n: replace(_choice(n), through_all=True) for n in cached} | chosen
        else:
            choice = _choice(argument)
            chosen[choice.label] = choice
    if not chosen:
        raise FeatcacheError("Name at least one method.")
    if idle := set(settings) - {choice.name for choice in chosen.values()}:
        raise FeatcacheError(f"--set names {name_some(sorted(idle))}, which --method does not run.")
    choices = [
        replace(c, options={**settings.get(c.name, {}), **c.options}) for c in chosen.values()
    ]
    for choice in choices:
        choice.create({})
    return choices


def parse_settings(assignments: Sequence[str]) -> dict[str, dict[str, str]]:
    """From `method.option=value`."""
    settings: dict[str, dict[str, str]] = {}
    for assignment in assignments:
        target, equals, value = assignment.partition("=")
        method, _, option = target.strip().rpartition(".")
        if not (equals and method):
            raise FeatcacheError(f"--set {assignment}: write method.option=value.")
        settings.setdefault(_spelled(method), {})[option] = value.strip()
    return settings


def configured(kind: type[Adapter], options: Mapping[str, Any]) -> Adapter:
    """An instance, with each option converted to its field's type and checked."""
    known = {field.name for field in fields(kind)}
    values = {}
    for typed, value in options.items():
        option, where = typed.replace("-", "_"), f"{name_of(kind)}.{typed}"
        if option not in known:
            raise FeatcacheError(
                f"There is no option {where}. It has {name_some(sorted(known), 30)}."
            )
        hint = get_type_hints(kind, include_extras=True)[option]
        try:
            checker = TypeAdapter(hint, config={"allow_inf_nan": False})
            values[option] = checker.validate_python(value)
        except ValidationError as error:
            raise FeatcacheError(f"{where}={value}: {first_fault(error)}.") from None
    return kind(**values)


def _spelled(name: str) -> str:
    return name if ":" in name else name.lower().replace("_", "-")


def _choice(argument: MethodArgument) -> Choice:
    if isinstance(argument, str):
        typed, *assignments = argument.split("+")
        name = _spelled(typed)
        options = parse_settings([f"{name}.{item}" for item in assignments]).get(name, {})
        kind = _users_class(name) if ":" in name else built_in(name)
        return Choice("+".join([name, *assignments]), name, kind, options)
    if isinstance(argument, type):
        return Choice(name_of(argument), name_of(argument), argument, {})
    name, defaults = name_of(type(argument)), {f.name: f.default for f in fields(argument)}
    changed = [
        f"{key}={value}" for key, value in argument.options.items() if value != defaults[key]
    ]
    return Choice("+".join([name, *changed]), name, type(argument), argument.options)


def _users_class(name: str) -> type[Adapter]:
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:  # last, so that a stray file cannot stand in for a library
        sys.path.append(os.getcwd())
    try:
        kind = getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise FeatcacheError(f"--method {name}: {error}.") from None
    if not (isinstance(kind, type) and issubclass(kind, Adapter)):
        raise FeatcacheError(f"--method {name}: the class must derive from adapters.Adapter.")
    return kind
