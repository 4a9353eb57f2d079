"""Options that cannot apply are refused, and the advice in messages can be pasted."""

import ast
import shlex
from pathlib import Path

import pytest
import typer

import adapters
import cli
import featcache
from adapters.commands.advice import MENTION, in_flags
from featcache import FeatcacheError

ROOT = Path(__file__).parents[1]
COMMANDS = typer.main.get_command(cli.app).commands
FLAGS = {name: {f for p in each.params for f in p.opts} for name, each in COMMANDS.items()}
VALUE = "a b's *.png"


def messages_of(path):
    """The text of each error and each line of the log, with an awkward value in every gap."""
    tree = ast.parse(path.read_text())
    inner = {id(part) for n in ast.walk(tree) if isinstance(n, ast.JoinedStr) for part in n.values}
    docstrings = {id(n.value) for n in ast.walk(tree) if isinstance(n, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else VALUE for p in node.values)
        elif isinstance(node, ast.Constant) and id(node) not in inner | docstrings:
            yield str(node.value)


MENTIONS = sorted(
    {
        match[0]
        for package in ("featcache", "adapters")
        for path in (ROOT / package).rglob("*.py")
        if path.name not in ("advice.py", "contract.py")
        for message in messages_of(path)
        for match in MENTION.finditer(message)
    }
)


@pytest.mark.parametrize("command", COMMANDS)
def test_all_advice_names_a_flag_of_its_command_and_survives_the_shell(command):
    assert len(MENTIONS) > 50
    flags_seen = 0
    for mention in MENTIONS:
        shown = in_flags(mention, command)
        if shown == mention:  # it is no option, but a column, say
            assert "=" not in mention, mention
            continue
        words, owner = shlex.split(shown.strip("`")), command
        if words[0] == "featcache":
            _, owner, *words = words
        assert owner in COMMANDS and set(words[:1]) <= FLAGS[owner], shown
        assert words[1:] == list(filter(None, [MENTION.fullmatch(mention)[3]])), shown
        flags_seen += bool(words)
    assert flags_seen > 40


def test_a_flag_goes_with_the_command_that_the_message_names():
    message = "Use `add_prompts()` with `classes=sea lion`, or `wording`, or `views=2`."
    assert in_flags(message, "fit") == (
        "Use `featcache prompts` with --classes 'sea lion', or --wording, or "
        "`featcache extract --views 2`."
    )


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("fit CACHE -o m.h5 --finding red", "--finding needs labels"),
        ("fit CACHE -o m.h5 --target label --finding red --finding blue", "is given 2 times"),
        ("fit CACHE -o m.h5 --group-column patient", "none is given"),
        ("fit CACHE -o m.h5 --method tcla --suspects s.csv", "has no --suspects"),
        ("adapt CACHE --separate-patients", "in --test"),
        ("predict MODEL CACHE -o p.csv --label-column dx", "No such option"),
        ("predict MODEL CACHE -o p.csv --path-column file", "none is given"),
        ("predict MODEL CACHE -o p.csv --root .", "none is given"),
        ("evaluate MODEL CACHE -o e --root .", "needs --thumbnails"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(command, says, cache, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapters.fit(cache, "model.h5", method="zero-shot")
    ran = run(*({"CACHE": cache, "MODEL": "model.h5"}.get(w, w) for w in command.split()))
    assert ran.code != 0 and says in ran.err


def test_also_in_python(cache):
    with pytest.raises(FeatcacheError, match="does nothing"):
        adapters.fit(cache).predict(cache, columns=featcache.Columns(finding="red"))
