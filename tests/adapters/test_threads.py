import signal
import threading

import pytest
import torch

import adapters
from adapters.episodes import features
from adapters.methods import training
from adapters.methods.scan import Scan
from adapters.methods.tcla import Tcla
from featcache import lanes
from featcache.internal import one_thread_if, side_by_side

PATIENCE = 60


@pytest.fixture(autouse=True)
def four_threads():
    torch.set_num_threads(4)
    yield
    assert torch.get_num_threads() == 4
    torch.set_num_threads(1)


def test_the_users_threads_come_back_after_a_small_fit_even_if_it_fails():
    with pytest.raises(KeyboardInterrupt), one_thread_if(True):
        assert torch.get_num_threads() == 1
        raise KeyboardInterrupt


def test_two_items_run_at_once_on_half_of_the_threads_each_and_keep_their_order():
    third_has_run = threading.Event()

    def work(item):
        assert item or third_has_run.wait(PATIENCE)
        if item == 2:
            third_has_run.set()
        with one_thread_if(item % 2):
            return item, torch.get_num_threads()

    assert list(side_by_side(work, range(4))) == [(0, 2), (1, 1), (2, 2), (3, 1)]
    assert list(side_by_side(lambda _: torch.get_num_threads(), [0])) == [4]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_lanes_track_gradients_as_their_caller_does(mode):
    def modes(_):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    with mode():
        before = modes(None)
        assert {*side_by_side(modes, range(3)), modes(None)} == {before}


def test_a_slow_item_does_not_let_the_later_results_pile_up(monkeypatch):
    monkeypatch.setattr(lanes, "MOST_RESULTS_HELD", 5)
    sixth_has_run, asked_for = threading.Event(), []

    def work(item):
        if item == 5:
            sixth_has_run.set()
        return item or sixth_has_run.wait(PATIENCE)

    results = side_by_side(work, (asked_for.append(item) or item for item in range(100)))
    assert next(results) and len(asked_for) == 6
    results.close()


def test_an_error_comes_after_the_results_before_it():
    results = side_by_side(lambda item: 6 // item, [3, 2, 0, 1])
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_study_gives_what_it_gives_on_one_thread(cache, monkeypatch):
    monkeypatch.setattr(features, "BLOCK_ROWS", 4)
    methods = "zero-shot,tcla,layer-ridge,scan+steps=5,tip-adapter,gda,proker,linear-probe,taskres+epochs=2"
    in_lanes = adapters.adapt(cache, method=methods, shots=[2, 3], seeds=2)
    with one_thread_if(True):
        in_turn = adapters.adapt(cache, method=methods, shots=[2, 3], seeds=2)
    for ours, theirs in zip(in_lanes.runs, in_turn.runs, strict=True):
        assert (ours.method, ours.draw, ours.accuracy) == (
            theirs.method,
            theirs.draw,
            theirs.accuracy,
        )
        assert ours.calibration_error == pytest.approx(theirs.calibration_error, abs=1e-4)


def test_a_users_method_stays_on_the_main_thread(cache, monkeypatch):
    monkeypatch.setattr(features, "BLOCK_ROWS", 4)
    used = set()

    class Own(Tcla):
        def fit(self, task):
            used.add(threading.current_thread())
            return super().fit(task)

        def logits(self, features):
            used.add(threading.current_thread())
            return super().logits(features)

    adapters.adapt(cache, method=["zero-shot", Own], shots=[1, 2], seeds=3)
    assert used == {threading.main_thread()}


def test_ctrl_c_ends_training_in_both_lanes(cache, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    rate, training_in, both_train = training.Schedule.rate, set(), threading.Barrier(2)

    def interrupting(*given):
        if threading.current_thread() not in training_in:
            training_in.add(threading.current_thread())
            if both_train.wait(PATIENCE) == 0:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return rate(*given)

    monkeypatch.setattr(training.Schedule, "rate", interrupting)
    with pytest.raises(KeyboardInterrupt):
        adapters.adapt(cache, method=Scan(steps=10**9), shots=[1, 2], seeds=1)
    assert len(training_in) == 2 and not any(lane.is_alive() for lane in training_in)
