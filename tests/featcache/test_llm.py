"""A real model, here and behind a real server. The mock server is for faults."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import featcache
from featcache import Cache, FeatcacheError
from featcache.prompts.llm import backends
from featcache.prompts.llm.questions import (
    confusable_pairs,
    copies_an_example,
    usable_answer,
)
from featcache.store.cache import EmbeddedPrompts
from tests.support.processes import wait_until

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "secret-key-123"


@pytest.fixture
def ask(own_cache, vit):
    def command(llm, **options):
        options = {"confusers": 2, "descriptions": 1, "model": str(vit), **options}
        return featcache.add_prompts(own_cache, llm=llm, **options)

    return command


@pytest.fixture
def server(monkeypatch):
    """`script` holds the next replies: text, a status, or seconds of silence. Then it answers well."""
    monkeypatch.setattr(backends, "RETRIES", 1)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            mock.requests.append((self.path, {k.title(): v for k, v in self.headers.items()}, body))
            reply = mock.script.pop(0) if mock.script else f"feature {len(mock.requests)}"
            rejected = [name for name in mock.rejects if name in json.loads(body)]
            reply = 400 if rejected else reply
            if isinstance(reply, float):
                time.sleep(reply)
                return
            content = {"choices": [{"message": {"role": "assistant", "content": reply}}]}
            if isinstance(reply, int):
                content = {"error": {"message": f"you sent {self.headers['Authorization']}"}}
            if rejected:
                content = {"error": {"message": "Unsupported parameter.", "param": rejected[0]}}
            self.send_response(reply if isinstance(reply, int) else 200)
            for header in (
                ("Content-Type", "application/json"),
                ("Retry-After", "0.01"),
                ("Location", "/elsewhere"),
            ):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.requests, mock.script, mock.url = [], [], f"http://127.0.0.1:{mock.server_port}"
        mock.rejects = []
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()


def assert_written_and_embedded(path, model):
    written = tomllib.loads(path.with_suffix(".prompts.toml").read_text())
    assert written["written_by"] == f"model-written by {model}"
    with Cache(path) as cache:
        stored, labels = cache.prompts("contrastive"), cache.classes
        assert len(stored.sentence) >= 4 and len(cache.prompts("descriptions").sentence) == 3
        for text, subject, confuser in zip(
            stored.sentence, stored.label, stored.confuser, strict=True
        ):
            assert text == written["contrastive"][labels[subject]][labels[confuser]]
            assert text.startswith(
                f"a photo of {labels[subject]}, distinguishable from {labels[confuser]} by "
            )


def test_settings_that_a_reasoning_model_rejects_are_left_out_from_then_on(server):
    server.rejects = ["max_tokens", "temperature"]
    backend = backends.Server(server.url, "reasoner", 5)
    answers = [backend.answer([{"role": "user", "content": "?"}], attempt) for attempt in (0, 1)]
    assert answers == ["feature 3", "feature 4"]
    sent = set(json.loads(server.requests[-1][2]))
    assert sent == {"model", "messages", "seed", "max_completion_tokens"}


def test_a_real_model_run_here(ask, own_cache):
    ask(SMALL_MODEL, confusers=1)
    assert_written_and_embedded(own_cache, SMALL_MODEL)


def test_a_real_model_behind_a_real_server(ask, own_cache, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [os.path.join(os.path.dirname(sys.executable), "transformers"), "serve", SMALL_MODEL]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]

    def listening():
        assert process.poll() is None, (tmp_path / "server.log").read_text()
        time.sleep(0.2)
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        open(tmp_path / "server.log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(listening, 300)
            ask(f"http://127.0.0.1:{port}/v1", llm_model=SMALL_MODEL, confusers=1)
        finally:
            process.kill()
    assert_written_and_embedded(own_cache, SMALL_MODEL)


def test_rate_limits_silence_and_bad_answers_are_retried(ask, server, own_cache):
    server.script = [429, "", "word " * 80, "a fine answer.", 1.0]
    counts = ask(server.url, llm_model="mock", timeout=0.5)
    assert (counts["descriptions"], counts["contrastive"], len(server.requests)) == (3, 6, 9 + 4)
    assert_written_and_embedded(own_cache, "mock")


def test_a_copy_of_the_worked_example_is_asked_for_again(ask, server, own_cache):
    server.script = ["blue", "green", "red", "Black and white stripes.", "dry dunes with no water"]
    assert ask(server.url, llm_model="mock")["contrastive"] == 6
    written = own_cache.with_suffix(".prompts.toml").read_text()
    assert "stripes" not in written and "dunes" not in written
    assert not copies_an_example("black and white stripes", "Grevy's zebra")


def test_answers_are_kept_and_a_rerun_asks_only_for_the_rest(ask, server, own_cache):
    before, server.script = own_cache.read_bytes(), ["one", "two", "three", "four", 500, 500]
    with pytest.raises(FeatcacheError, match="status 500"):
        ask(server.url, llm_model="mock")
    assert own_cache.read_bytes() == before
    answers = own_cache.with_suffix(".prompts.toml")
    answers.write_text(answers.read_text().replace("blue: one", "edited by the user"))
    server.requests.clear()
    ask(server.url, llm_model="mock")
    assert len(server.requests) == 5 and "edited by the user" in answers.read_text()
    with pytest.raises(FeatcacheError, match="`save`"):
        ask(server.url, llm_model="another")


def test_a_question_that_never_gets_an_answer_is_reported(ask, server, messages):
    server.script = ["a", "b", "c", "", "", ""]
    assert ask(server.url, llm_model="mock")["contrastive"] == 5
    assert "'blue against green'" in messages.text


@pytest.mark.parametrize(
    ("status", "says"),
    [(401, "refused the key"), (400, r"\[key\]"), (307, "status 307"), (429, "limits the rate")],
)
def test_the_key_goes_to_the_named_server_and_nowhere_else(
    ask, server, monkeypatch, tmp_path, capsys, messages, status, says
):
    monkeypatch.setenv("FEATCACHE_LLM_KEY", KEY)
    server.script = ["fine", status, status]
    with pytest.raises(FeatcacheError, match=says) as failure:
        ask(server.url, llm_model="mock")
    assert {(path, headers["Authorization"]) for path, headers, _ in server.requests} == {
        ("/v1/chat/completions", f"Bearer {KEY}")
    }
    assert KEY not in str(failure.value) + messages.text + "".join(capsys.readouterr())
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.iterdir())


def test_only_class_wording_is_sent(ask, server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    ask(server.url, llm_model="mock")
    assert not any(private in str(server.requests) for private in (KEY, ".png", "own.h5", "train"))


def test_confusers_are_the_nearest_texts_both_ways_round():
    angles = np.radians([0, 10, 50, 50])
    embedding = np.column_stack([np.cos(angles), np.sin(angles)]) * [[1], [9], [2], [2]]
    templates = EmbeddedPrompts(None, np.arange(4), None, embedding)
    assert confusable_pairs(templates, ["a", "b", "c", "c"], 1) == [
        (0, 1),
        (1, 0),
        (1, 2),
        (1, 3),
        (2, 1),
        (3, 1),
    ]


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        ('"Long stripes." They are', "Long stripes."),
        ("<think>hm</think>\nHere they are:\n1. **Long** stripes. And more.", "Long stripes."),
        ("I'm sorry, I cannot.", ""),
        ("red red red red red", ""),
        ("What is a zebra?", ""),
    ],
)
def test_an_answer_is_its_first_sentence(reply, kept):
    assert usable_answer(reply) == kept
