import numpy as np
import pytest

import adapters
from adapters.episodes.draws import NO_ROWS, Episode
from adapters.episodes.noise import with_label_noise
from featcache import FeatcacheError


def noisy_labels(classes, shots, share, seed=0):
    labels = np.repeat(np.arange(classes), shots)
    clean = Episode(seed, shots, np.arange(len(labels)), labels, NO_ROWS, NO_ROWS)
    hashes = np.array([f"image {at}" for at in clean.support])
    return labels, with_label_noise(clean, share, hashes).labels


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("shots", [1, 2, 5])
@pytest.mark.parametrize("share", [0.001, 0.1, 0.25, 0.5, 1.0])
def test_any_share_above_zero_changes_labels_and_empties_no_class(classes, shots, share):
    fewest = 2 if shots == 1 else 1  # at one shot, a label can only be traded
    for seed in range(5):
        true, noisy = noisy_labels(classes, shots, share, seed)
        assert (noisy != true).sum() == max(int(share * len(true) + 0.5), fewest)
        assert set(noisy) == set(true)


def test_a_share_of_zero_changes_nothing():
    assert np.array_equal(*noisy_labels(3, 1, 0.0))


@pytest.mark.parametrize(("classes", "shots"), [(1, 4), (3, 0)])
def test_noise_with_no_other_class_to_give_is_refused(classes, shots):
    with pytest.raises(FeatcacheError, match="two classes"):
        noisy_labels(classes, shots, 0.25)


def test_a_caption_gives_the_real_share_where_whole_labels_cannot_come_near(cache, tmp_path):
    options = {"method": "tcla", "seeds": 1, "output": tmp_path}
    study = adapters.adapt(cache, shots=[1, 4], label_noise=0.05, **options)
    assert "5% of the labels wrong (in fact 8.3% to 66.7%)" in str(study)
    assert "never to none (in fact 8.3% to 66.7%)" in study.report.read_text()
    assert "in fact" not in str(adapters.adapt(cache, method="tcla", shots=4, label_noise=0.25))
