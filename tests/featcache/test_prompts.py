import json
import shutil

import numpy as np
import pytest

import featcache
from featcache import Cache, FeatcacheError
from featcache.prompts.files import read_prompt_argument
from featcache.prompts.sets import prompt_sets
from featcache.records import ClassName
from featcache.sources.storage.base import Folder
from tests.support.caches import contents

CLASSES = [
    ClassName(label=label, wording=wording)
    for label, wording in (("SeaLake", "sea or lake"), ("n1", "missile"), ("n2", "missile"))
]


def sets_of(tmp_path, name, text, chosen=""):
    (tmp_path / name).write_bytes(text.encode())
    sets = prompt_sets([read_prompt_argument(f"{chosen}{tmp_path / name}")], CLASSES, "user")
    return {name: [tuple(sentence) for sentence in found.sentences] for name, found in sets.items()}


def sentences(path, name):
    with Cache(path) as cache:
        return list(cache.prompts(name).sentence)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.txt", "a {}.\n"),
        ("t.TXT", "\ufeff# mine\r\n\r\n  a {class}.  "),
        ("t.json", '["a {}."]'),
        ("t.toml", 'templates = "a {}."'),
    ],
)
def test_templates_read_alike_from_every_form(tmp_path, name, text):
    assert sets_of(tmp_path, name, text) == {
        "templates": [("a sea or lake.", 0, -1), ("a missile.", 1, -1), ("a missile.", 2, -1)]
    }


def test_sentences_join_by_label_or_wording_and_never_by_position(tmp_path):
    content = {"n2": "two", "unused": ["x"], "Missile": ["both", " "], "Sea_or_Lake": ["wet"]}
    assert sets_of(tmp_path, "d.json", json.dumps(content)) == {
        "descriptions": [("wet", 0, -1), ("both", 1, -1), ("two", 2, -1), ("both", 2, -1)]
    }


def test_a_contrastive_sentence_keeps_its_subject_and_its_confuser(tmp_path):
    content = {
        "SeaLake": ["sea or lake, unlike a missile"],
        "n1": ["unlike sea or lake"],
        "n2": ["sharp"],
    }
    found = sets_of(tmp_path, "c.json", json.dumps(content), "Contrastive=")["contrastive"]
    assert [sentence[1:] for sentence in found] == [(0, 2), (1, 0), (2, -1)]
    text = '[contrastive]\nSeaLake.n1 = "a"\nn1.n2 = "b"\nn2.SeaLake = ["c"]'
    assert sets_of(tmp_path, "c.toml", text)["contrastive"] == [
        ("a", 0, 1),
        ("b", 1, 2),
        ("c", 2, 0),
    ]


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("d.json", '{"missile": ["x"]}', "class 'SeaLake'"),
        ("d.json", '{"n1": ["x"], "n1": ["y"]}', "twice"),
        ("d.json", '{"n1": [', "not valid JSON"),
        ("t.txt", "My templates\na {}.", "'My templates' has no {}"),
        ("t.txt", "\n", "No sentence"),
        ("t.txt", "{}" + "x" * 10_001, "past the limit"),
        ("t.toml", 'template = ["a {}."]', "template"),
    ],
)
def test_a_faulty_prompt_file_is_explained(tmp_path, name, text, says):
    with pytest.raises(FeatcacheError, match=says):
        sets_of(tmp_path, name, text)


def test_a_long_prompt_is_cut_and_counted_unless_it_would_lose_the_class(
    images, vit, tmp_path, monkeypatch
):
    (tmp_path / "tail.txt").write_text("a {}" + " very" * 40 + "\nshort {}")
    featcache.extract(images, tmp_path / "c.h5", model=vit, prompts=tmp_path / "tail.txt")
    assert featcache.info(tmp_path / "c.h5")["prompts"]["templates"]["cut"] == 3
    (tmp_path / "head.txt").write_text("very " * 40 + "{}")
    monkeypatch.setattr(Folder, "read", None)  # before any image work
    with pytest.raises(FeatcacheError, match="would cut 'blue'"):
        featcache.extract(images, tmp_path / "d.h5", model=vit, prompts=tmp_path / "head.txt")


def test_prompts_are_added_with_no_images_and_outlive_a_new_extraction(own_images, vit, tmp_path):
    path, (templates, described) = tmp_path / "c.h5", (tmp_path / "t.txt", tmp_path / "d.json")
    templates.write_text("so {}.")
    described.write_text(json.dumps({"red": "warm", "green": "leafy", "blue": "cold"}))
    featcache.extract(
        own_images, tmp_path / "direct.h5", model=vit, prompts=[templates, described], views=1
    )
    featcache.extract(own_images, path, model=vit, views=1)
    before, moved = contents(path), shutil.move(own_images, tmp_path / "away")
    assert featcache.add_prompts(path, [templates, described], model=str(vit)) == {
        "templates": 3,
        "negative": 3,
        "descriptions": 3,
    }
    assert all((row == before[key]).all() for key, row in contents(path).items())
    with Cache(path) as added, Cache(tmp_path / "direct.h5") as direct:
        assert np.allclose(
            added.prompts("descriptions").embedding,
            direct.prompts("descriptions").embedding,
            atol=1e-5,
        )
    for split in ("train", "val", "test"):
        shutil.rmtree(moved / split / "green")
    featcache.extract(moved, path, model=vit, drop_missing=True)
    assert (sentences(path, "templates"), sentences(path, "descriptions")) == (
        ["so blue.", "so red."],
        ["cold", "warm"],
    )


def test_other_weights_are_refused_and_the_cache_stays_whole(
    own_cache, tiny, tmp_path, monkeypatch
):
    (tmp_path / "t.txt").write_text("so {}.")
    before = own_cache.read_bytes()
    with pytest.raises(FeatcacheError, match=r"different encoders: weights"):
        featcache.add_prompts(own_cache, tmp_path / "t.txt", model=str(tiny("vit", 1)))
    monkeypatch.setenv("FEATCACHE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(FeatcacheError, match="Say where it is, with `model`"):
        featcache.add_prompts(own_cache, tmp_path / "t.txt")
    assert own_cache.read_bytes() == before
