"""Archives, shards, Parquet and .npz files give what the same images in a folder give."""

import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import adapters
import featcache
from featcache import FeatcacheError, home
from featcache.errors import UnreadableImageError
from featcache.sources.source import read_source
from featcache.sources.storage import base as storage
from featcache.sources.storage import streams
from featcache.sources.storage.containers import open_storage
from tests.support.listings import rows_in

NAMES = ["blue", "green", "red"]
SPLITS = ("train", "val", "test")


def files_of(images, split):
    return [(p, NAMES.index(p.parent.name)) for p in sorted((images / split).rglob("*.png"))]


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return path


def as_zip(images, folder):
    return shutil.make_archive(folder / "set", "zip", images.parent, images.name)


def as_tar(images, folder):
    return shutil.make_archive(folder / "set", "tar", images)


def as_webdataset(images, folder):
    for split in SPLITS:
        for shard in range(2):
            members = {}
            for at, (path, label) in enumerate(files_of(images, split)[shard::2]):
                members |= {
                    f"{at % 2}/{at}.png": path.read_bytes(),
                    f"{at % 2}/{at}.cls": b"%d" % label,
                }
            write_tar(folder / f"set-{split}-{shard:04}.tar", members)
    return folder


def as_parquet(images, folder):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": NAMES}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    (folder / "data").mkdir()
    for split in SPLITS:
        rows = [
            {"image": {"bytes": path.read_bytes(), "path": path.name}, "label": label}
            for path, label in files_of(images, split)
        ]
        table = pa.Table.from_pylist(rows, metadata=about)
        pq.write_table(table, folder / f"data/{split}-00000-of-00001.parquet", row_group_size=5)
    return folder


def as_npz(images, folder):
    arrays = {}
    for split in SPLITS:
        files = files_of(images, split)
        arrays[f"{split}_images"] = np.stack([np.asarray(Image.open(path)) for path, _ in files])
        arrays[f"{split}_labels"] = np.array([[label] for _, label in files])
    np.savez_compressed(folder / "set.npz", **arrays)
    return folder / "set.npz"


def rows_of(path):
    """Label, split and embedding, in an order that depends on the picture alone."""
    with featcache.Cache(path) as cache:
        images = cache.images
        order = np.lexsort(images.fingerprint.T)
        embeddings = cache.read("visual/embedding", np.arange(len(images)))[order]
        return list(zip(images.label[order], images.split[order], strict=True)), embeddings


@pytest.mark.parametrize("pack", [as_zip, as_tar, as_webdataset, as_parquet, as_npz])
def test_a_container_gives_a_folders_rows_in_shards_and_resumes(pack, images, cache, vit, tmp_path):
    (tmp_path / "in").mkdir()
    source, output = tmp_path / pack(images, tmp_path / "in"), tmp_path / "c.h5"
    before = sorted((tmp_path / "in").rglob("*"))
    first = featcache.extract(source, output, model=vit, shard="0/2", workers=1)
    rest = featcache.extract(source, output, model=vit)
    assert first.encoded and first.encoded + rest.encoded == 54
    assert featcache.extract(source, output).encoded == 0
    (meanings, embeddings), expected = rows_of(output), rows_of(cache)
    assert meanings == expected[0] and np.allclose(embeddings, expected[1], atol=1e-2)
    assert sorted((tmp_path / "in").rglob("*")) == before

    with featcache.Cache(output) as opened:
        paths = sorted(opened.images.path)
    assert sorted(adapters.fit(output).predict(source).paths) == paths
    reopened = open_storage(source)
    assert all(reopened.stamp(path) and reopened.read(path) for path in paths)
    with pytest.raises(UnreadableImageError):
        reopened.read("nothing.png")


def test_a_cache_remembers_where_its_images_are(images, vit, tmp_path, monkeypatch):
    places = {}
    monkeypatch.setattr(home, "remember_place", places.__setitem__)
    output = featcache.extract(images, tmp_path / "c.h5", model=vit).output
    assert places[f"images:{output.resolve()}"] == str(images.resolve())


def test_hugging_faces_class_names_are_the_labels(images, tmp_path):
    assert read_source(as_parquet(images, tmp_path)).listing.labels == NAMES


def test_a_table_may_lie_in_the_archive_or_beside_it(tmp_path):
    text = "id,label\nx,a\ny,b"
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for name in ("pics/x.png", "pics/y.png", "__MACOSX/pics/._x.png", "labels.csv"):
            archive.writestr(name, text)
    (tmp_path / "t.csv").write_text(text)
    for found in (
        read_source(tmp_path / "set.zip"),
        read_source(tmp_path / "t.csv", tmp_path / "set.zip"),
    ):
        assert [e[:2] for e in rows_in(found.listing)] == [("pics/x.png", "a"), ("pics/y.png", "b")]
        assert found.listing.storage.read("pics/x.png") == text.encode()


@pytest.mark.parametrize("pack", [as_zip, as_tar, as_parquet, as_npz])
def test_a_member_past_the_limit_is_refused_from_its_header(pack, images, tmp_path, monkeypatch):
    listing = read_source(pack(images, tmp_path)).listing
    monkeypatch.setattr(storage, "MAX_IMAGE_BYTES", 100)
    for method in (listing.storage.stamp, listing.storage.read):
        with pytest.raises(UnreadableImageError, match="too large"):
            method(rows_in(listing)[0].path)


def test_a_stream_is_read_in_any_order_with_little_memory(images, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "REMEMBERED_BYTES", 20_000)
    opened, files = open_storage(as_npz(images, tmp_path)), files_of(images, "train")
    for at in (20, 3, 19, 23, 0):
        found = np.load(io.BytesIO(opened.read(f"train_images/{at:06}")))
        assert (found == np.asarray(Image.open(files[at][0]))).all()


def test_what_cannot_be_read_in_place_or_is_damaged_says_so(images, tmp_path):
    whole = write_tar(tmp_path / "cut.tar", {"1.png": bytes(512), "2.png": bytes(512)})
    whole.write_bytes(whole.read_bytes()[:1024])
    for name in ("no.zip", "no.parquet", "no.npz", "no.xlsx"):
        (tmp_path / name).write_text("text")
    shutil.make_archive(tmp_path / "packed", "gztar", images)
    np.savez(tmp_path / "volumes.npz", train_images=np.zeros((2, 8, 8, 8), "u1"))
    np.savez(tmp_path / "objects.npz", images=np.zeros((1, 8, 8), "u1"), labels=np.array([{}]))
    np.savez(tmp_path / "chest.npz", images=np.zeros((2, 8, 8), "u1"), labels=[[1, 1], [0, 1]])
    for name, says in {
        "cut.tar": "cut short",
        "no.zip": "not a whole zip",
        "no.npz": "not a whole zip",
        "no.parquet": "not a Parquet file",
        "no.xlsx": "not a workbook",
        "packed.tar.gz": "plain .tar",
        "volumes.npz": "Volumes are not read",
        "objects.npz": "allow_pickle=False",
        "chest.npz": "1 have several labels",
    }.items():
        with pytest.raises(FeatcacheError, match=says):
            read_source(tmp_path / name)


def noise(count):
    """Few enough levels to be compressed, so that damage spreads."""
    return np.random.default_rng(0).integers(0, 16, (count, 32, 32, 3), np.uint8) * 16


def png_of(values):
    Image.fromarray(values).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_npz(path):
    np.savez_compressed(path, images=noise(40), labels=np.arange(40) % 2)


def write_plain_npz(path):
    np.savez(path, images=noise(40), labels=np.arange(40) % 2)


def write_zip(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for at, values in enumerate(noise(40)):
            archive.writestr(f"{at % 2}/{at}.png", png_of(values))


def write_parquet(path):
    table = pa.table({"image": list(map(png_of, noise(40))), "label": np.arange(40) % 2})
    pq.write_table(table, path, write_page_checksum=True, row_group_size=10)


@pytest.mark.parametrize(
    ("name", "write", "workers"),
    [
        ("a.npz", write_npz, None),
        ("a.npz", write_plain_npz, 1),
        ("a.zip", write_zip, None),
        ("a.parquet", write_parquet, 1),
    ],
)
def test_a_damaged_container_is_refused(name, write, workers, vit, tmp_path):
    write(path := tmp_path / name)
    data = bytearray(path.read_bytes())
    data[len(data) // 8] ^= 0x55
    path.write_bytes(data)
    with pytest.raises(FeatcacheError, match="is damaged"):
        featcache.extract(path, tmp_path / "out/c.h5", model=vit, workers=workers)
    assert not (tmp_path / "out/c.h5").exists()
    if (
        name == "a.npz"
    ):  # the others have a checksum for each image or page, and may leave sound parts
        assert not list((tmp_path / "out").iterdir())
        with pytest.raises(FeatcacheError, match="is damaged"):
            featcache.extract(tmp_path, dry_run=True, model=vit)


def test_an_archive_in_which_one_file_would_hide_another_is_refused(tmp_path):
    first, second = (write_tar(tmp_path / f"{n}.tar", {"1.png": n.encode()}) for n in "ab")
    (tmp_path / "cat.tar").write_bytes(first.read_bytes() + second.read_bytes())
    with pytest.raises(FeatcacheError, match="goes on after its end"):
        read_source(tmp_path / "cat.tar")
    write_tar(tmp_path / "twice.tar", {"1.png": b"a", "./1.png": b"b"})
    with zipfile.ZipFile(tmp_path / "twice.zip", "w") as archive:
        archive.writestr("a/1.png", "a")
        archive.writestr("a\\1.png", "b")
    for name in ("twice.tar", "twice.zip"):
        with pytest.raises(FeatcacheError, match="several files under one name"):
            read_source(tmp_path / name)


def test_a_zip_of_a_method_that_is_not_read_names_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/1.png", "a")
        archive.getinfo("a/1.png").compress_type = 9
    with pytest.raises(FeatcacheError, match=r"Deflate64.*Unpack"):
        read_source(tmp_path / "a.zip")
