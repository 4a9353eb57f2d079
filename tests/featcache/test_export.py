import pytest

import adapters
import featcache
from featcache import FeatcacheError
from tests.support.caches import figures, read_csv
from tests.support.pictures import COLOURS, save

METHODS = "zero-shot,tcla,layer-ridge,scan+steps=3"


@pytest.fixture(scope="module")
def private(tmp_path_factory, vit):
    """No splits, patients' names in the paths and groups, and a skipped file."""
    root, lines = tmp_path_factory.mktemp("clinic"), ["path,label,group"]
    for number in range(48):
        label = list(COLOURS)[number % 3]
        save(root / f"Smith{number}.png", colour=COLOURS[label] if number % 5 else (99, 99, 99))
        lines.append(f"Smith{number}.png,{label},Smith-{number // 2}")
    (root / "Smith-lost.png").write_text("broken")
    (root / "Smith.csv").write_text("\n".join([*lines, "Smith-lost.png,red,"]))
    (root / "p.toml").write_text('written_by = "Dr Smith"\ntemplates = ["all {}."]')
    return featcache.extract(
        root / "Smith.csv", root / "c.h5", model=vit, views=2, prompts=root / "p.toml"
    ).output


def test_an_export_names_nobody_and_gives_the_same_figures(private, vit, tmp_path):
    shared = featcache.export(private, tmp_path / "shared.h5", key=tmp_path / "key.csv")
    assert b"Smith" in private.read_bytes() and vit.name.encode() in private.read_bytes()
    assert b"Smith" not in shared.read_bytes() and vit.name.encode() not in shared.read_bytes()
    original, copy = (
        adapters.adapt(path, method=METHODS, shots=[1, 3], seeds=3) for path in (private, shared)
    )
    assert figures(copy) == figures(original)
    assert [(r.auroc, r.calibration_error) for r in copy.runs] == [
        (r.auroc, r.calibration_error) for r in original.runs
    ]
    assert len(featcache.info(shared)["skipped"]) == 1
    key = read_csv(tmp_path / "key.csv")
    assert len({row["code"] for row in key}) == 48 and len({row["group_code"] for row in key}) == 24


def test_layers_and_views_can_be_left_out(private, tmp_path, messages):
    some = featcache.export(private, tmp_path / "some.h5", layers=[2, 4], views=False)
    assert list(featcache.info(some)["encoder"]["taps"]) == [
        "embedding",
        "block02/cls",
        "block02/mean",
        "block04/cls",
        "block04/mean",
    ]
    assert some.stat().st_size < private.stat().st_size / 2
    assert len(adapters.adapt(some, method=METHODS, shots=2, seeds=1).runs) == 4
    bare = featcache.export(private, tmp_path / "bare.h5", layers=[])
    with pytest.raises(FeatcacheError, match="tcla needs the layers"):
        adapters.adapt(bare, method="tcla")
    assert adapters.adapt(bare, shots=1, seeds=1, settings={"scan": {"steps": 1}}).methods == [
        "zero-shot",
        "scan",
    ]
    assert "layer-ridge needs the layers" in messages.text


def test_an_export_replaces_nothing(private, own_cache):
    with pytest.raises(FeatcacheError, match="also an input"):
        featcache.export(private, private, overwrite=True)
    with pytest.raises(FeatcacheError, match="`overwrite`"):
        featcache.export(private, own_cache)
