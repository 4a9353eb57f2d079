"""Methods by name, and their options from text."""

import difflib
import hashlib
import inspect
import os
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from importlib import import_module
from itertools import product
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from adapters.methods.base import Adapter
from adapters.methods.listing import BUILT_IN
from featcache import FeatcacheError
from featcache.internal import first_fault, limits, name_some

MethodArgument = str | Adapter | type[Adapter]
Settings = Mapping[str, Mapping[str, Any]]


def built_in(name: str) -> type[Adapter]:
    if name not in BUILT_IN:
        close = difflib.get_close_matches(name, BUILT_IN, 2)
        hint = f"Did you mean {name_some(close)}?" if close else "`list_methods()` lists them."
        raise FeatcacheError(f"There is no method {name!r}. {hint}")
    module, _, attribute = BUILT_IN[name].home.partition(":")
    return getattr(import_module(f"adapters.methods.{module}"), attribute)


def list_methods() -> dict[str, type[Adapter]]:
    """Every built-in method, by name."""
    return {name: built_in(name) for name in BUILT_IN}


def name_of(kind: type[Adapter]) -> str:
    home = f"{kind.__module__}:{kind.__qualname__}"
    return next((n for n, h in BUILT_IN.items() if f"adapters.methods.{h.home}" == home), home)


@dataclass(frozen=True)
class Choice:
    """A method as it was asked for. `label` is its name in the results.

    If it has the position of an `encoder`, it is given that one alone.
    """

    label: str
    name: str
    kind: type[Adapter]
    options: Mapping[str, Any]
    through_all: bool = False
    encoder: int | None = None

    def create(self, defaults: Mapping[str, Any]) -> Adapter:
        """defaults: the data set's own settings, which the user's options override."""
        return configured(self.kind, {**defaults, **self.options})

    def code(self) -> str:
        """Changes when the method's scores may have, so that a study never mixes the two."""
        if self.name in BUILT_IN:
            return f"revision {self.kind.revision}"
        digest = hashlib.sha256()
        for kind in self.kind.__mro__[: self.kind.__mro__.index(Adapter)]:
            try:
                digest.update(inspect.getsource(sys.modules[kind.__module__]).encode())
            except (OSError, TypeError, KeyError):  # in a notebook, nothing tells it from the last
                return uuid.uuid4().hex
        return digest.hexdigest()[:16]


def choose(
    arguments: Sequence[MethodArgument] | MethodArgument, settings: Settings
) -> list[Choice]:
    """Each is a name, `name+option=value`, `module:Class`, `all`, a class or an instance.

    A list of values in `settings` gives a variant of the method for each.
    """
    if isinstance(arguments, str):
        arguments = [name.strip() for name in arguments.split(",") if name.strip()]
    asked: dict[str, Choice] = {}
    for argument in limits.listed(arguments):
        if isinstance(argument, str) and argument.lower() == "all":
            needs = {name: kind.needs for name, kind in list_methods().items()}
            cached = [name for name, own in needs.items() if not (own.live_encoder or own.pool)]
            asked = {n: replace(_choice(n), through_all=True) for n in cached} | asked
        else:
            choice = _choice(argument)
            asked[choice.label] = choice
    if not asked:
        raise FeatcacheError("Name at least one method.")
    settings = {spelled(name): options for name, options in settings.items()}
    if idle := set(settings) - {choice.name for choice in asked.values()}:
        raise FeatcacheError(
            f"`settings` names {name_some(sorted(idle))}, which `method` does not run."
        )
    choices = {
        variant.label: variant
        for choice in asked.values()
        for variant in _variants(choice, settings.get(choice.name, {}))
    }
    for choice in choices.values():
        choice.create({})
    return list(choices.values())


def on_each_encoder(choices: Sequence[Choice], encoders: Sequence[str]) -> list[Choice]:
    """Each method on each encoder alone; and on all together, if it can use several."""
    names = [name.removeprefix("hf-hub:") for name in encoders]
    names = [n if names.count(n) == 1 else f"encoder {at}" for at, n in enumerate(names, 1)]
    variants = []
    for choice in choices:
        variants += [
            replace(choice, label=f"{choice.label} on {name}", encoder=at, through_all=True)
            for at, name in enumerate(names)
        ]
        variants += [choice] * choice.kind.needs.all_encoders
    return variants


def choose_one(argument: MethodArgument, settings: Settings) -> Choice:
    choice, *others = choose(argument, settings)
    if others:
        raise FeatcacheError(
            "A model has one method and one value for each option. `adapt()` compares several."
        )
    return choice


def parse_settings(assignments: Sequence[str]) -> dict[str, dict[str, list[str]]]:
    """From `method.option=value`. An option that is repeated has several values."""
    settings: dict[str, dict[str, list[str]]] = {}
    for assignment in assignments:
        target, equals, value = assignment.partition("=")
        method, _, option = target.strip().rpartition(".")
        if not (equals and method):
            raise FeatcacheError(f"`settings={assignment}`: write method.option=value.")
        options = settings.setdefault(spelled(method), {})
        options.setdefault(option.replace("-", "_"), []).append(value.strip())
    return settings


def _variants(choice: Choice, settings: Mapping[str, Any]) -> list[Choice]:
    """The options in the method's own name or instance come before `settings`."""
    values = {
        option: _values(choice, option, value)
        for typed, value in settings.items()
        if (option := typed.replace("-", "_")) not in choice.options
    }
    variants = []
    for combination in product(*values.values()):
        options = dict(zip(values, combination, strict=True))
        varied = [f"{name}={value}" for name, value in options.items() if len(values[name]) > 1]
        label = "+".join([choice.label, *varied])
        variants.append(replace(choice, label=label, options={**options, **choice.options}))
    return variants


def _values(choice: Choice, option: str, given: object) -> list[Any]:
    """A list, or text with commas, holds several; unless the option itself takes a list or any text."""
    if isinstance(choice.kind().options.get(option), list | tuple):
        return [given]
    takes_text = get_type_hints(choice.kind).get(option) in (str, str | None)
    return [
        value
        for each in (given if isinstance(given, list) else [given])
        for value in (each.split(",") if isinstance(each, str) and not takes_text else [each])
    ]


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


def spelled(name: str) -> str:
    return name if ":" in name else name.lower().replace("_", "-")


def _choice(argument: MethodArgument) -> Choice:
    if isinstance(argument, str):
        typed, *assignments = argument.split("+")
        name = spelled(typed)
        values = parse_settings([f"{name}.{item}" for item in assignments]).get(name, {})
        if twice := [option for option, given in values.items() if len(given) > 1]:
            raise FeatcacheError(f"{argument} sets {twice[0]} twice.")
        options = {option: given[0] for option, given in values.items()}
        kind = _users_class(name) if ":" in name else built_in(name)
        return Choice("+".join([name, *assignments]), name, kind, options)
    if isinstance(argument, type):
        return Choice(name_of(argument), name_of(argument), argument, {})
    name, defaults = name_of(type(argument)), {f.name: f.default for f in fields(argument)}
    changed = {key: value for key, value in argument.options.items() if value != defaults[key]}
    label = "+".join([name, *(f"{key}={value}" for key, value in changed.items())])
    return Choice(label, name, type(argument), changed)


def _users_class(name: str) -> type[Adapter]:
    module, _, attribute = name.partition(":")
    sys.path.append(os.getcwd())  # last, so that a stray file cannot stand in for a library
    try:
        kind = getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise FeatcacheError(f"`method={name}`: {error}.") from None
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(os.getcwd()))
    if not (isinstance(kind, type) and issubclass(kind, Adapter)):
        raise FeatcacheError(f"`method={name}`: the class must derive from adapters.Adapter.")
    return kind
