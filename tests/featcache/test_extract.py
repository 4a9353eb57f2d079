import getpass
import os
import shutil
import socket

import pytest
from PIL import Image

import featcache
from featcache import Cache, FeatcacheError
from featcache.atomic import OvertakenError
from featcache.encoder.open_clip.encoder import OpenClipEncoder
from featcache.extraction import inventory
from featcache.sources.storage.base import Folder
from featcache.store.parts import PartWriter
from featcache.store.writer import RowWriter
from tests.support.caches import assert_same_rows, contents
from tests.support.pictures import save


@pytest.fixture
def extract(own_images, vit, tmp_path):
    def again(output="c.h5", **options):
        return featcache.extract(
            own_images, tmp_path / output, **{"model": vit, "device": "cpu", **options}
        )

    return again


def test_only_new_and_changed_images_are_encoded(extract, own_images, tmp_path):
    assert extract().encoded == 54
    assert extract().encoded == 0
    for number in range(10):
        save(own_images / f"train/red/new{number}.png")
    save(own_images / "test/blue/testblue0.png", key="retaken")
    (own_images / "val/red/valred0.png").unlink()
    assert extract().encoded == 11
    extract("fresh.h5")
    assert_same_rows(contents(tmp_path / "c.h5"), contents(tmp_path / "fresh.h5"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.h5", "colours", "fresh.h5"]


def test_a_corrected_label_costs_no_encoding(extract, own_images):
    extract()
    (own_images / "train/red/trainred0.png").rename(own_images / "train/blue/moved.png")
    again = extract()
    assert (again.encoded, again.census.counts["train"]) == (0, {"blue": 9, "green": 8, "red": 7})


def test_views_are_added_kept_and_redone_when_their_recipe_changes(extract, tmp_path):
    extract(views=1)
    assert extract(views=3).encoded == 24 * 2
    assert extract().encoded == 0
    extract("fresh.h5", views=3, workers=2)
    assert_same_rows(contents(tmp_path / "c.h5"), contents(tmp_path / "fresh.h5"))
    assert len(contents(tmp_path / "c.h5")) == 54 + 24 * 3
    assert extract(view_area=(0.08, 1)).encoded == 24 * 3
    assert extract(test_views=2).encoded == 18 * 2


def test_train_per_class_keeps_that_many_usable_images_and_is_recorded(
    extract, own_images, tmp_path
):
    for number in range(4):
        (own_images / f"train/red/broken{number}.png").write_text(f"broken {number}")
    assert extract(train_per_class=3).census.counts["train"] == {"blue": 3, "green": 3, "red": 3}
    assert featcache.info(tmp_path / "c.h5")["train_per_class"] == 3


@pytest.mark.parametrize(
    ("change", "says"),
    [({"resize": "pad"}, "resize crop against pad"), ({"range": (0, 9)}, "range"), ({}, "weights")],
)
def test_another_encoders_output_is_neither_reused_nor_replaced(
    extract, tiny, tmp_path, change, says
):
    extract()
    before, change = (tmp_path / "c.h5").read_bytes(), change or {"model": tiny("vit", 1)}
    with pytest.raises(FeatcacheError, match=f"{says}.*`overwrite`"):
        extract(**change)
    assert (tmp_path / "c.h5").read_bytes() == before
    assert extract(**change, overwrite=True).encoded == 54


def test_nor_is_another_data_set_or_a_file_that_is_no_cache(extract, vit, tmp_path):
    save(tmp_path / "other/cat/1.png")
    save(tmp_path / "other/dog/2.png")
    featcache.extract(tmp_path / "other", tmp_path / "c.h5", model=vit)
    (tmp_path / "thesis.h5").write_text("years of work")
    for output in ("c.h5", "thesis.h5"):
        with pytest.raises(FeatcacheError, match="`overwrite`"):
            extract(output)
    assert (tmp_path / "thesis.h5").read_text() == "years of work"


def test_bad_files_are_skipped_named_and_recorded(extract, own_images, tmp_path):
    whole = (own_images / "train/red/trainred0.png").read_bytes()
    (own_images / "train/red/cut.png").write_bytes(whole[:200])
    (own_images / "train/red/empty.jpg").touch()
    (own_images / "test/red/scan.nii.gz").write_text("volume")
    os.mkfifo(own_images / "test/red/pipe.png")
    os.symlink("nowhere", own_images / "test/red/dangling.png")
    Image.open(own_images / "val/red/valred0.png").save(
        own_images / "val/red/really-a-jpeg.PNG", "JPEG"
    )
    extract()
    info = featcache.info(tmp_path / "c.h5")
    assert info["images"] == 55
    assert {
        file["path"].rpartition("/")[2]: file["reason"].partition(":")[0]
        for file in info["skipped"]
    } == {
        "cut.png": "unreadable",
        "empty.jpg": "unreadable",
        "scan.nii.gz": "unsupported",
        "pipe.png": "unreadable",
        "dangling.png": "unreadable",
    }


@pytest.mark.parametrize(
    ("folder", "count", "says"), [("red", 7, "over a tenth"), ("grey", 1, "class 'grey'")]
)
def test_many_bad_files_or_a_lost_class_are_an_error(
    extract, own_images, tmp_path, folder, count, says
):
    (own_images / "train" / folder).mkdir(exist_ok=True)
    for number in range(count):
        (own_images / f"train/{folder}/{number}.png").write_text(f"broken {number}")
    with pytest.raises(FeatcacheError, match=says):
        extract()
    assert not (tmp_path / "c.h5").exists()


def test_copies_conflicts_and_leaks_are_reported(extract, own_images):
    shutil.copy(own_images / "test/red/testred0.png", own_images / "train/red/leak.png")
    shutil.copy(own_images / "train/red/trainred1.png", own_images / "train/blue/conflict.png")
    found = extract()
    assert (found.encoded, found.census.copies, found.census.leaks) == (
        54,
        2,
        ["train/red/leak.png"],
    )
    assert found.census.conflicts == ["train/blue/conflict.png", "train/red/trainred1.png"]


def test_a_dry_run_loads_no_weights_and_foretells_the_cache(
    extract, own_images, tmp_path, monkeypatch
):
    (own_images / "train/red/broken.png").write_text("broken")
    with monkeypatch.context() as patch:
        patch.setattr(OpenClipEncoder, "load", None)
        dry = extract(dry_run=True, preview=tmp_path / "sheet.png", views=20)
    assert not (tmp_path / "c.h5").exists() and Image.open(tmp_path / "sheet.png").width > 500
    real = extract(views=20)
    assert dry.census == real.census
    assert dry.size == pytest.approx(real.size, rel=0.15)


def test_shards_share_the_work_even_when_an_image_arrives_between_them(
    extract, own_images, tmp_path
):
    first = extract(shard="0/2", views=1).encoded
    save(own_images / "test/blue/0-first-in-order.png")
    second = extract(shard="1/2", views=1).encoded
    assert not (tmp_path / "c.h5").exists() and min(first, second) > 20
    last = extract(views=1).encoded
    assert last <= 1 and first + second + last == 55 + 24
    extract("fresh.h5", views=1)
    assert_same_rows(contents(tmp_path / "c.h5"), contents(tmp_path / "fresh.h5"))


@pytest.fixture
def opened(monkeypatch):
    paths, read = [], Folder.read
    monkeypatch.setattr(
        Folder, "read", lambda folder, path: paths.append(path) or read(folder, path)
    )
    return paths


def test_each_file_is_read_once_by_its_shard_and_not_again_to_assemble(extract, opened):
    encoded = [extract(shard=f"{index}/3").encoded for index in range(3)]
    assert len(opened) == len(set(opened)) == sum(encoded) == 54
    assert extract().encoded == 0 and len(opened) == 54


def test_a_file_that_changes_after_its_shard_is_read_again(extract, own_images, opened, tmp_path):
    extract(shard="0/1")
    path = own_images / "test/red/testred0.png"
    before = path.stat()
    save(path, key="retaken")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert extract().encoded == 1 and opened[54:] == ["test/red/testred0.png"]


def test_overwrite_reuses_no_old_part_but_its_own_shards_build_on_each_other(extract, tmp_path):
    extract(shard="0/1", precision="bfloat16")
    assert extract(overwrite=True).encoded == 54
    assert [run["precision"] for run in featcache.info(tmp_path / "c.h5")["provenance"]] == [
        "float32"
    ]
    assert sum(extract(shard=f"{index}/2", overwrite=True).encoded for index in range(2)) == 54
    assert extract(overwrite=True).encoded == 0 and not (tmp_path / "c.h5.parts").exists()


@pytest.mark.parametrize("per_class", [None, 2])
def test_shards_too_small_to_hold_a_class_or_a_split_encode_just_what_is_wanted(
    extract, own_images, tmp_path, per_class
):
    (own_images / "train/red/broken.png").write_bytes(b"not a picture")
    (own_images / "test/red/empty.png").touch()
    options = {"views": 1, "test_views": 2, "train_per_class": per_class}
    encoded = [extract(shard=f"{index}/20", **options).encoded for index in range(20)]
    assert 0 in encoded and extract(**options).encoded == 0
    assert sum(encoded) == extract("fresh.h5", **options).encoded
    assert_same_rows(contents(tmp_path / "c.h5"), contents(tmp_path / "fresh.h5"))
    assert not (tmp_path / "c.h5.parts").exists()


def test_interleaved_rows_are_assembled_in_long_runs(extract, own_images, tmp_path, monkeypatch):
    extract(views=1)
    for number in range(20):
        save(own_images / f"train/red/new{number}.png")
    for index in range(3):
        extract(shard=f"{index}/3")
    extract("fresh.h5", views=1)
    row_bytes = 2 * sum(featcache.info(tmp_path / "c.h5")["encoder"]["taps"].values())
    monkeypatch.setattr(inventory, "GATHERED_BYTES", 16 * row_bytes)
    written, put = [], RowWriter.put

    def watched(writer, name, rows, values):
        written.extend([rows.tolist()] * (name == "visual/embedding"))
        put(writer, name, rows, values)

    monkeypatch.setattr(RowWriter, "put", watched)
    assert extract().encoded == 0
    assert written == [list(range(at, min(at + 16, 74))) for at in range(0, 74, 16)]
    assert_same_rows(contents(tmp_path / "c.h5"), contents(tmp_path / "fresh.h5"))


def test_shards_update_a_cache_but_not_one_of_another_data_set(extract, own_images, vit, tmp_path):
    extract()
    save(own_images / "test/blue/new.png")
    assert sum(extract(shard=f"{index}/2").encoded for index in range(2)) == 1
    save(tmp_path / "other/a/x.png")
    save(tmp_path / "other/b/y.png")
    with pytest.raises(FeatcacheError, match="another data set"):
        featcache.extract(tmp_path / "other", tmp_path / "c.h5", model=vit, shard="0/1")


def test_the_run_that_assembles_refuses_what_the_shards_lost(extract, own_images):
    for path in own_images.glob("train/red/*"):
        path.write_bytes(path.name.encode())
    assert sum(extract(shard=f"{index}/2").encoded for index in range(2)) == 54 - 8
    with pytest.raises(FeatcacheError, match="at least 6 of 54 files cannot be used"):
        extract()


def test_a_run_overtaken_in_its_only_pass_still_gives_its_rate(extract, monkeypatch, messages):
    add = PartWriter.add

    def overtaken(parts, *_):
        monkeypatch.setattr(PartWriter, "add", add)
        extract()
        raise OvertakenError(parts)

    monkeypatch.setattr(PartWriter, "add", overtaken)
    assert extract(batch_size=4).encoded == 4
    assert "Encoded 4 images at " in messages.text


def test_views_in_parts_survive_an_assembly_that_forgot_to_ask_for_them(extract):
    extract(shard="0/1", views=2)
    extract()
    assert extract(views=2).encoded == 0


@pytest.mark.parametrize("where", [0.0, 0.9])
def test_a_damaged_part_is_encoded_again(extract, tmp_path, where):
    extract(shard="0/1")
    (part,) = (tmp_path / "c.h5.parts").iterdir()
    data = bytearray(part.read_bytes())
    data[int(where * len(data))] ^= 1
    part.write_bytes(data)
    assert extract().encoded == 54


def test_the_file_names_no_folder_user_or_host(cache, tmp_path_factory):
    with Cache(cache) as opened:
        texts = [
            opened.read(n).tobytes() for n in opened.array_names if opened.read(n).dtype.kind == "S"
        ]
    for private in (
        str(tmp_path_factory.getbasetemp()),
        f"/{getpass.getuser()}",
        f'"{socket.gethostname()}"',
    ):
        assert not any(private.encode() in text for text in texts)
