"""The rules of docs/code.md."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import adapters
import featcache
from featcache import internal

ROOT = Path(__file__).parents[1]
# A folder imports only those before it, and featcache's loose modules, which import no folder.
ORDER = {
    "featcache": "table sources catalogue pixels encoder store labels prompts sharing extraction",
    "adapters": "episodes methods unlabelled scores fitted labelling study report evaluation commands",
}
SOURCE = [path for package in ORDER for path in sorted((ROOT / package).rglob("*.py"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def rank(package, name, *_):
    folders = ORDER[package].split()
    if name in folders:
        return folders.index(name)
    # featcache's loose modules come first, and those of adapters just before its commands.
    return -1 if package == "featcache" else len(folders) - 1.5


def test_each_folder_imports_only_those_before_it():
    backwards = [
        (str(path), ".".join(imported))
        for path in SOURCE
        for place in [path.relative_to(ROOT).parts]
        for imported in imports(path)
        if (imported[0] == place[0] and len(imported) > 1 and rank(*imported) > rank(*place))
        or imported[0] == "cli"
        or (imported[0], place[0]) == ("adapters", "featcache")
    ]
    assert not backwards


def test_adapters_uses_only_featcaches_public_and_declared_names():
    paths = list((ROOT / "adapters").rglob("*.py"))
    used = {
        ".".join(name[1:]) for path in paths for name in imports(path) if name[0] == "featcache"
    }
    declared = {"", "internal", *(f"internal.{name}" for name in internal.__all__)}
    assert "Cache" in used and used - declared <= set(featcache.__all__)


def test_only_one_module_calls_private_operators():
    users = [path.name for path in SOURCE if re.search(r"torch\.(ops|_C)\b", path.read_text())]
    assert users == ["kernels.py"]


def test_only_the_command_line_names_flags():
    def naming_a_flag(path):
        strings = (
            node.value
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Constant)
        )
        return [
            text
            for text in strings
            if isinstance(text, str) and re.search(r"(^| )--[a-z]+[a-z-]*( |$|\.)", text)
        ]

    library = [path for path in SOURCE if "commands" not in path.parent.parts]
    assert not [
        text for path in library for text in naming_a_flag(path) if "featcache --help" not in text
    ]
    assert naming_a_flag(ROOT / "adapters/commands/cache.py")


@pytest.mark.parametrize(
    "function",
    [
        *(featcache.extract, featcache.add_prompts, featcache.export, featcache.from_arrays),
        featcache.merge,
        *(adapters.adapt, adapters.fit, adapters.predict, adapters.load, adapters.Model.predict),
        *(adapters.FewShotClassifier, adapters.check_adapter, adapters.demo),
        *(adapters.suggest, adapters.Labeller, adapters.evaluate, adapters.load_study),
    ],
)
def test_public_functions_document_every_parameter(function):
    described = re.findall(r"^ {4}([\w, ]+): ", inspect.getdoc(function), re.MULTILINE)
    assert set(inspect.signature(function).parameters) - {"self"} <= set(
        ", ".join(described).split(", ")
    )
