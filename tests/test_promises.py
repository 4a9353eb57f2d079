"""The quick part of benchmarks/promises: the settings that are hardest, with few trials."""

import pytest

from benchmarks.promises import decisions, folds, intervals, leads, shortcuts


@pytest.mark.parametrize(
    "setting",
    [
        intervals.Setting((2, 2), 20, 0.9, 0.6),
        intervals.Setting((2, 40), 1, 0.0, 0.9, "outright"),
        intervals.Setting((5, 5), 20, 0.9, 0.99),
        intervals.Setting((20, 20), "uneven", 0.7, 0.9, "outright"),
        intervals.Setting((20, 20), "by class", 0.7, 0.9, "outright"),
        intervals.Setting((10, 10), 10, 0.7, 0.9, "outright", mixed=True),
    ],
    ids=str,
)
def test_intervals_hold_the_true_value(setting):
    found = intervals.coverage(setting, trials=500).set_index("measure")
    assert found.given["balanced_accuracy"] == 1 and found.covered.min() >= 0.93


def test_intervals_are_no_wider_than_they_need_be():
    """Many weakly correlated images of a patient are worth more than one."""
    one, twenty = (
        intervals.coverage(intervals.Setting((150, 150), images, 0.1, 0.8), trials=5)
        .set_index("measure")
        .width["balanced_accuracy"]
        for images in (1, 20)
    )
    normal_width = 2 * 1.96 * (0.8 * 0.2 / 300) ** 0.5
    assert one < 1.1 * normal_width and twenty < one / 2


@pytest.mark.parametrize("images", [10, "uneven"])
def test_thresholds_and_sets_hold_for_new_patients(images):
    found = decisions.kept(decisions.Setting((19, 19), images, 0.9), trials=25)
    assert found["sensitivity"] > decisions.SENSITIVITY - 0.015
    assert found["coverage"] > decisions.COVERAGE - 0.02


def test_intervals_of_folds_hold_only_with_their_doubled_variance():
    setting = folds.Setting((40, 40), 5, 0.0)  # where the folds' fits are least stable
    assert min(folds.coverage(setting, trials=100).values()) >= 0.93
    assert min(folds.coverage(setting, trials=100, inflation=1.0).values()) < 0.93


def test_noise_is_seldom_taken_for_a_shortcut():
    found = shortcuts.flagged(shortcuts.Setting((40, 250), 3), trials=60)
    assert found["any noise"] <= 0.05 and found["the site"] == 1


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("shape", ["one is constant", "20 test images"])
def test_a_lead_is_seldom_claimed_between_equal_methods(shape, seeds):
    found = leads.kept(leads.made_up(shape, methods=2), seeds, trials=1000)
    assert found["covered"] >= 0.93 and 0.02 <= found["false leads"] <= 0.07


def test_macro_f1_has_no_interval_where_its_bias_would_break_it():
    few, many = (
        intervals.coverage(intervals.Setting((2,) * n, 1, 0.0, 0.95), 1) for n in (25, 120)
    )
    assert "macro_f1" in set(few.measure) - set(many.measure)
