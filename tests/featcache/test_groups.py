"""Patients and twins: whatever ties two images together keeps them on one side."""

import shutil

import numpy as np
import pytest
from PIL import Image

import adapters
import featcache
from featcache import Cache, Columns, FeatcacheError
from featcache.pixels.fingerprint import fingerprint
from featcache.records import SourceOptions
from featcache.sources.source import read_source
from featcache.table.twins import FINGERPRINT_BYTES, first_twins
from tests.support.dicoms import STORED, dataset_of, written
from tests.support.listings import rows_in
from tests.support.pictures import COLOURS, photograph, touch_images


def groups_of(source, columns=Columns(), **options):
    return [
        e.group
        for e in rows_in(read_source(source, None, SourceOptions(**options), columns).listing)
    ]


def table(tmp_path, **columns):
    cells = {"path": [f"{n}.png" for n in range(6)], "label": "aabbab"} | columns
    lines = [cells, *zip(*cells.values(), strict=True)]
    (tmp_path / "t.csv").write_text("\n".join(",".join(line) for line in lines))
    return tmp_path / "t.csv"


@pytest.mark.parametrize(
    "name",
    ["patient_id", "Patient ID", "patientId", "subject", "Case No.", "lesion_id", "scene", "MRN"],
)
def test_a_column_that_plainly_names_the_patient_is_the_group(tmp_path, name):
    path = table(tmp_path, **{name: "112233", "Patient Age": "777777"})
    assert groups_of(path) == list("112233")
    assert groups_of(path, groups="none") == [""] * 6


def test_of_two_such_columns_the_one_that_holds_the_other_is_taken(tmp_path):
    assert groups_of(table(tmp_path, lesion_id="112345", patient_id="111122")) == list("111122")


@pytest.mark.parametrize(
    "columns",
    [{"patient_id": "112233", "scene_id": "123123"}, {"lesion": "mmccmc"}, {"study_id": "112233"}],
    ids=str,
)
def test_where_that_is_ambiguous_it_stops_and_asks(tmp_path, columns):
    path, name = table(tmp_path, **columns), next(iter(columns))
    with pytest.raises(
        FeatcacheError, match=rf"cannot tell.*`columns.group={name}`.*`groups=none`"
    ):
        groups_of(path)
    assert groups_of(path, Columns(group=name)) == list(columns[name])


def test_two_sites_that_number_patients_alike_are_told_apart_by_both_columns(tmp_path):
    path = table(tmp_path, site="xxxyyy", patient_id="112112")
    assert len(set(groups_of(path, Columns(group="site+patient_id")))) == 4


@pytest.mark.parametrize(
    "layout", ["{c}/{p}", "train/{c}/{p}/left", "{c}/train/{p}", "{c}/benign/{p}"]
)
def test_patients_folders_inside_a_class_are_groups(tmp_path, layout):
    patients = [("a", "patient1"), ("a", "Patient_02"), ("b", "patient1"), ("b", "P3")]
    touch_images(tmp_path, [layout.format(c=c, p=p) + "/x.png" for c, p in patients])
    assert sorted(groups_of(tmp_path)) == sorted(p for _, p in patients)


def test_folders_that_may_be_patients_or_kinds_need_an_answer(tmp_path):
    touch_images(tmp_path, ["a/smith/1.png", "a/jones/2.png", "b/3.png"])
    with pytest.raises(FeatcacheError, match=r"'jones', 'smith'.*`groups=folders`"):
        groups_of(tmp_path)
    assert groups_of(tmp_path, groups="folders") == ["jones", "smith", ""]
    assert groups_of(tmp_path, groups="none") == [""] * 3


def test_a_patient_spelt_two_ways_is_one_and_unknown_is_nobody(tmp_path):
    train, test = ["P1", "12", "007", "unknown", "p2"], ["p1 ", "12.0", "7", "Unknown", "p20"]
    splits = ["train"] * 5 + ["test"] * 5
    featcache.from_arrays(
        tmp_path / "c.h5", np.eye(10), labels="ab" * 5, splits=splits, groups=train + test
    )
    assert featcache.info(tmp_path / "c.h5")["leaks"] == ["0", "1", "2"]


@pytest.mark.parametrize("patient", ["Anonymous", "0001"])
def test_a_dicom_id_that_every_file_shares_is_no_group(tmp_path, patient):
    for at, name in enumerate(["train/a/1", "train/b/2", "test/a/3", "test/b/4"]):
        (tmp_path / name).parent.mkdir(parents=True)
        values = np.random.default_rng(at).permuted(STORED)
        (tmp_path / name).write_bytes(written(dataset_of(values, PatientID=patient)))
    census = featcache.extract(tmp_path, dry_run=True, model="ViT-B-32/openai").census
    assert (census.groups, census.leaks) == (0, [])


@pytest.fixture
def two_years(tmp_path):
    """Two caches of 12 patients each, of whom 4 are in both."""
    generator, caches = np.random.default_rng(0), []
    for name, first in (("first", 0), ("second", 8)):
        patients = np.repeat(np.arange(first, first + 12), 2)
        columns = {"labels": patients % 2, "groups": [f"P{n}" for n in patients]}
        caches.append(
            featcache.from_arrays(tmp_path / f"{name}.h5", generator.random((24, 5)), **columns)
        )
    return caches


def barred(source, test, messages, **options):
    messages.clear()
    adapters.adapt(source, test=test, method="layer-ridge", shots=1, seeds=1, **options)
    return [line.rpartition(" ")[2] for line in messages.messages if "overlap the test" in line]


def test_exports_keep_shared_patients_apart_as_their_caches_do(two_years, tmp_path, messages):
    first, second = two_years
    exports = [
        featcache.export(cache, tmp_path / f"shared{n}.h5") for n, cache in enumerate(two_years)
    ]
    for pair in ((first, second), exports, (first, exports[1]), (exports[0], second)):
        assert barred(*pair, messages) == ["8."]
    assert barred(first, second, messages, separate_patients=True) == []


def test_exports_from_two_machines_are_not_assumed_to_share_nobody(
    two_years, tmp_path, monkeypatch, messages
):
    ours = featcache.export(two_years[0], tmp_path / "ours.h5")
    monkeypatch.setenv("FEATCACHE_HOME", str(tmp_path / "elsewhere"))
    theirs = featcache.export(two_years[1], tmp_path / "theirs.h5")
    assert set(Cache(ours).images.group).isdisjoint(Cache(theirs).images.group)
    with pytest.raises(FeatcacheError, match=r"cannot be compared.*`separate_patients`"):
        barred(ours, theirs, messages)
    assert barred(ours, theirs, messages, separate_patients=True) == []


def test_a_test_image_saved_again_or_resized_into_training_is_never_drawn(
    own_images, vit, tmp_path
):
    for at, colour in enumerate(COLOURS):
        photograph(at).save(own_images / f"test/{colour}/original.png")
    photograph(0).save(own_images / "train/red/twin.bmp")
    photograph(1).save(own_images / "train/green/twin.jpg", quality=75)
    photograph(2).resize((80, 60)).save(own_images / "train/blue/twin.png")
    census = featcache.extract(own_images, tmp_path / "c.h5", model=vit).census
    assert census.leaks == ["train/blue/twin.png", "train/green/twin.jpg", "train/red/twin.bmp"]
    assert len(census.twins) == 6 and adapters.fit(tmp_path / "c.h5").labels_used == 24

    shutil.move(own_images / "test", tmp_path / "hospital")
    for folder, name in ((own_images / "train", "a.h5"), (tmp_path / "hospital", "b.h5")):
        featcache.extract(folder, tmp_path / name, model=vit)
    with pytest.raises(FeatcacheError, match="can give only 8"):
        adapters.adapt(tmp_path / "a.h5", test=tmp_path / "b.h5", method="tcla", shots=9)


def test_look_alikes_are_not_twins():
    generator = np.random.default_rng(0)
    calm_sea = [
        Image.fromarray(generator.normal((30, 60, 90), 0.6, (64, 64, 3)).astype("u1"))
        for _ in range(50)
    ]
    plain = [Image.new("RGB", (40, 40), (200, shade, 0)) for shade in range(20)]
    stripes = [
        Image.fromarray(np.tile(generator.permutation(64).astype("u1"), (64, 1))) for _ in range(20)
    ]
    tinted = [
        Image.blend(photograph(0), Image.new("RGB", (160, 120), c), 0.3) for c in COLOURS.values()
    ]
    pictures = [*calm_sea, *plain, *stripes, *tinted]
    found = np.array([list(fingerprint(picture)) for picture in pictures], "u1")
    assert first_twins(found).tolist() == list(range(len(pictures)))


def test_the_search_finds_what_comparing_all_pairs_would():
    generator = np.random.default_rng(0)
    originals = generator.integers(0, 256, (20_000, FINGERPRINT_BYTES), np.uint8)
    bits = np.unpackbits(originals[:500], axis=1)
    for row, count in zip(bits, [14] * 250 + [15] * 250, strict=True):
        row[generator.choice(256, count, replace=False)] ^= 1
    found = first_twins(np.vstack([originals, np.packbits(bits, axis=1)]))
    assert found.tolist() == [*range(20_000), *range(250), *range(20_250, 20_500)]
