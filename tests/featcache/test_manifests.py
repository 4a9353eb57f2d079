"""Each shipped manifest against a mock of its data set's tree, written out here by hand."""

import json

import pytest

import adapters
import featcache
from adapters.methods.registry import built_in, configured
from featcache import FeatcacheError
from featcache.prompts.choose import choose_prompts
from featcache.sources.source import read_source
from tests.support.listings import classes_of, rows_in
from tests.support.pictures import touch_images

KIDNEY = "CT-KIDNEY-DATASET-Normal-Cyst-Tumor-Stone/" * 2
CHEXPERT = "CheXpert-v1.0-small/train"
TENCH, GOLDFISH = "n01440764", "n01443537"
# name: {path under the root: (label, split, group)}
TREES = {
    "busi": {
        "Dataset_BUSI_with_GT/benign/benign (1).png": ("benign",),
        "Dataset_BUSI_with_GT/normal/normal (1).png": ("normal",),
    },
    "brain-mri": {
        "Training/notumor/a.jpg": ("notumor", "train"),
        "Testing/glioma/b.jpg": ("glioma", "test"),
    },
    "pneumonia": {
        "chest_xray/train/PNEUMONIA/person1_virus_6.jpeg": ("PNEUMONIA", "train", "person1_virus"),
        "chest_xray/test/NORMAL/NORMAL2-IM-0007-0001.jpeg": ("NORMAL", "test", "NORMAL2-IM-0007"),
    },
    "covidx": {
        "train/a.png": ("positive", "train", "COVID 1"),
        "test/b.jpg": ("negative", "test", "5"),
    },
    "shenzhen-tb": {
        "CXR_png/CHNCXR_0001_0.png": ("normal",),
        "CXR_png/CHNCXR_0400_1.png": ("tuberculosis",),
    },
    "chexpert": {
        f"{CHEXPERT}/patient1/s/v.jpg": ("Edema", "", "patient1"),
        f"{CHEXPERT}/patient2/s/v.jpg": ("Pleural Effusion", "", "patient2"),
    },
    "ct-kidney": {f"{KIDNEY}Cyst/a.jpg": ("Cyst",), f"{KIDNEY}Stone/b.jpg": ("Stone",)},
    "sars-cov-2-ct": {
        "COVID/Covid (1).png": ("COVID",),
        "non-COVID/Non-Covid (1).png": ("non-COVID",),
    },
    "lc25000": {
        "set/colon_image_sets/colon_n/a.jpeg": ("colon_n",),
        "set/lung_image_sets/lung_scc/b.jpeg": ("lung_scc",),
    },
    "fgvc-aircraft": {
        "images/0001.jpg": ("707-320", "train"),
        "images/0002.jpg": ("Cessna 172", "val"),
        "images/0003.jpg": ("F/A-18", "test"),
    },
    "imagenet": {
        f"images/train/{TENCH}/a.JPEG": (TENCH, "train"),
        f"images/val/{GOLDFISH}/b.JPEG": (GOLDFISH, "test"),
    },
    "imagenet-v2": {
        f"imagenetv2-matched-frequency-format-val/{n}/a.jpeg": (w, "test")
        for n, w in ((0, TENCH), (2, "n01484850"), (10, "n01530575"))
    },
    **{
        f"imagenet-{name}": {f"{folder}/{w}/a.jpg": (w, "test") for w in (TENCH, GOLDFISH)}
        for name, folder in (("sketch", "images"), ("a", "imagenet-a"), ("r", "imagenet-r"))
    },
    "caltech101": {"Motorbikes/a.jpg": ("motorbike",), "yin_yang/b.jpg": ("yin_yang",)},
    "eurosat": {"2750/SeaLake/a.jpg": ("Sea or Lake",), "2750/River/b.jpg": ("River",)},
}
TEXT_FILES = {
    "covidx": {
        "train.txt": "COVID 1 a.png positive sirm\n",
        "test.txt": "5 b.jpg negative cohen\n",
    },
    "chexpert": {
        f"{CHEXPERT}.csv": "Path,Frontal/Lateral,Atelectasis,Cardiomegaly,Consolidation,"
        "Edema,Pleural Effusion\n"
        f"{CHEXPERT}/patient1/s/v.jpg,Frontal,,0.0,0.0,1.0,\n{CHEXPERT}/patient2/s/v.jpg,Frontal,,,,,1.0\n"
        f"{CHEXPERT}/patient3/s/two.jpg,Frontal,1.0,,,1.0,\n{CHEXPERT}/patient4/s/side.jpg,Lateral,1.0,,,,\n"
        f"{CHEXPERT}/patient5/s/unsure.jpg,Frontal,,0.0,-1.0,1.0,\n"
    },
    "fgvc-aircraft": {
        f"images_variant_{s}.txt": f"{line}\n"
        for s, line in (
            ("train", "0001 707-320"),
            ("val", "0002 Cessna 172"),
            ("test", "0003 F/A-18"),
        )
    },
    "imagenet-a": {"imagenet-a/README.txt": "not an image"},
}
LEFT_OUT = {
    "caltech101": ["BACKGROUND_Google/c.jpg", "Faces_easy/d.jpg"],
    "busi": ["Dataset_BUSI_with_GT/benign/benign (1)_mask.png"],
}
COOP = {
    "caltech101": ("Caltech101", "101_ObjectCategories"),
    "oxford-pets": ("OxfordPets", "images"),
    "stanford-cars": ("StanfordCars", "."),
    "oxford-flowers": ("OxfordFlowers", "jpg"),
    "food101": ("Food101", "images"),
    "sun397": ("SUN397", "SUN397"),
    "dtd": ("DescribableTextures", "images"),
    "eurosat": ("EuroSAT", "2750"),
    "ucf101": ("UCF101", "UCF-101-midframes"),
}


def read(name, root):
    return read_source(name, root)


def assert_lists(name, root, expected):
    source = read(name, root)
    found = {
        (source.listing.root / e.path).relative_to(root).as_posix(): e[1:]
        for e in rows_in(source.listing)
    }
    assert found == {path: (*meaning, "", "")[:3] for path, meaning in expected.items()}
    assert "differs in its counts" in source.listing.notes[-1]
    sets = choose_prompts(source, classes_of(source), [], None)
    assert sets["templates"].info.origin == "manifest"
    if source.manifest.prompts:
        assert all(
            "model-written" in sets[n].info.written_by for n in ("descriptions", "contrastive")
        )


def test_both_papers_sets_are_shipped_and_each_is_mocked_here():
    manifests = featcache.datasets()
    assert set(manifests) == set(TREES) | set(COOP)
    assert [m.paper for m in manifests.values()].count("tcla") == 9 and len(manifests) == 9 + 11 + 4
    for manifest in manifests.values():
        assert all(
            (
                manifest.source,
                manifest.citation,
                manifest.model,
                manifest.modality,
                manifest.tested_on,
            )
        )
        for method, options in manifest.settings_with_validation.items():
            configured(built_in(method), options)


@pytest.mark.parametrize("name", TREES)
def test_a_manifest_reads_its_tree(name, tmp_path):
    touch_images(tmp_path, [*TREES[name], *LEFT_OUT.get(name, [])])
    for path, text in TEXT_FILES.get(name, {}).items():
        (tmp_path / path).write_text(text)
    assert_lists(name, tmp_path, TREES[name])


@pytest.mark.parametrize("name", COOP)
def test_a_manifest_reads_coops_layout(name, tmp_path):
    title, folder = COOP[name]
    split = {"train": [["a/1.jpg", 1, "River"]], "val": [], "test": [["b/2.jpg", 2, "Forest"]]}
    (tmp_path / f"split_zhou_{title}.json").write_text(json.dumps(split))
    touch_images(tmp_path / folder, ["a/1.jpg", "b/2.jpg"])
    prefix = "" if folder == "." else f"{folder}/"
    assert_lists(
        name,
        tmp_path,
        {f"{prefix}a/1.jpg": ("River", "train"), f"{prefix}b/2.jpg": ("Forest", "test")},
    )


def test_kaggles_copies_are_read(tmp_path):
    inner = {p.removeprefix("CheXpert-v1.0-small/"): m for p, m in TREES["chexpert"].items()}
    touch_images(tmp_path / "chexpert", inner)
    (tmp_path / "chexpert/train.csv").write_text(TEXT_FILES["chexpert"][f"{CHEXPERT}.csv"])
    assert_lists("chexpert", tmp_path / "chexpert", inner)

    shenzhen = {p.replace("CXR_png", "images/images"): m for p, m in TREES["shenzhen-tb"].items()}
    assert_lists("shenzhen-tb", touch_images(tmp_path / "shenzhen", shenzhen), shenzhen)

    cars = {
        "cars_train/cars_train/1.jpg": ("a", "train"),
        "cars_test/cars_test/1.jpg": ("b", "test"),
    }
    split = {"train": [["cars_train/1.jpg", 0, "a"]], "test": [["cars_test/1.jpg", 1, "b"]]}
    touch_images(tmp_path / "cars", cars)
    (tmp_path / "cars/split_zhou_StanfordCars.json").write_text(json.dumps(split))
    assert_lists("stanford-cars", tmp_path / "cars", cars)


def test_imagenets_wording_follows_the_wordnet_id(tmp_path):
    touch_images(tmp_path, [f"imagenet-r/{w}/a.jpg" for w in ("n03773504", "n04008634", GOLDFISH)])
    wording = {name.label: name.wording for name in classes_of(read("imagenet-r", tmp_path))}
    assert wording == {GOLDFISH: "goldfish", "n03773504": "missile", "n04008634": "missile"}


def test_a_wrong_root_says_what_was_expected(tmp_path):
    with pytest.raises(FeatcacheError, match=r"expected split_zhou_Food101\.json, images"):
        read("food101", tmp_path)
    with pytest.raises(FeatcacheError, match="`root`"):
        read("food101", None)


def test_your_own_manifest_sets_pixels_wording_and_methods(own_images, vit, tmp_path):
    manifest = own_images / "mine.toml"
    text = 'modality = "CT"\nresize = "pad"\nwording = {RED = "crimson"}\n'
    text += 'settings.tcla.layers = 2\n[[layout]]\nkind = "folders"\n'
    manifest.write_text(text)
    featcache.extract(manifest, tmp_path / "c.h5", model=vit)
    info = featcache.info(tmp_path / "c.h5")
    assert (info["name"], info["modality"], info["wording"]["RED"]) == ("mine", "ct", "crimson")
    assert info["encoder"]["identity"]["preprocessing"]["resize"] == "pad"
    assert info["settings"] == {"tcla": {"layers": 2}}
    manifest.write_text(text.replace("RED", "rde"))
    with pytest.raises(FeatcacheError, match="names the label 'rde'"):
        read(manifest, None)
    manifest.write_text(text.replace("tcla", "tlca"))
    featcache.extract(manifest, tmp_path / "c.h5")
    with pytest.raises(FeatcacheError, match=r"settings for 'tlca'.*Did it mean 'tcla'"):
        adapters.adapt(tmp_path / "c.h5", method="tcla")
    manifest.write_text(text.replace("resize", "resise"))
    with pytest.raises(FeatcacheError, match=r"mine\.toml: resise"):
        read(manifest, None)
