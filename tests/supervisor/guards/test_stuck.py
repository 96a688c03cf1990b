import itertools
import pickle
import random

import pytest

from outlay import StuckDetector

BLOCKED = "This call repeats a recent one, so it was not run."


def lookup(number):
    return "lookup", {"query": f"k {number}"}, f"SEEN-k-{number} " * 20, False


def edit(number):
    return "edit", {"path": "app.py", "text": f"attempt {number}"}, "saved", False


def check(result, is_error=True):
    return "shell", {"command": "pytest"}, result, is_error


def blocked(step):
    return *step[:2], BLOCKED, True


def watch(steps, detector=None):
    """The verdicts, up to the first stop."""
    detector = detector or StuckDetector()
    verdicts = []
    for step in steps:
        verdicts.append(detector.observe(*step))
        if verdicts[-1] == "stop":
            break
    return verdicts


def assert_stopped(verdicts, by):
    assert verdicts[-1] == "stop"
    assert "warn" in verdicts
    assert len(verdicts) <= by


@pytest.fixture(params=[0, 200], ids=["at the start", "after good work"])
def detector(request):
    detector = StuckDetector()
    watch((lookup(f"earlier {n}") for n in range(request.param)), detector)
    return detector


def test_one_call_repeated_is_warned_then_stopped(detector):
    assert watch([lookup(1)] * 9, detector) == ["ok", "ok", "warn", "stop"]
    assert detector.reason == "the same call got the same result 4 times in a row"


def test_one_call_blocked_again_and_again_is_stopped(detector):
    assert_stopped(watch([lookup(1)] + [blocked(lookup(1))] * 9, detector), by=5)


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize(("period", "by"), [(2, 11), (3, 12), (8, 17), (64, 73)])
def test_a_cycle_is_stopped(detector, period, by, block):
    cycle = [lookup(n) for n in range(period)]
    again = [blocked(step) for step in cycle] if block else cycle
    assert_stopped(watch(cycle + again * 20, detector), by)
    assert "repeating earlier ones" in detector.reason


def test_the_same_edit_and_the_same_failure_are_stopped(detector):
    assert_stopped(watch([edit(1), check("1 failing")] * 20, detector), by=10)


@pytest.mark.parametrize(
    "noise",
    ["in 0.{}s", "took {} ms", "at 2026-01-05T09:30:{}.123Z", "<Job object at 0x7f{}c0>"],
)
def test_clocks_and_addresses_do_not_make_a_result_new(noise):
    steps = [check(f"1 failing {noise.format(n)}") for n in range(10, 20)]
    assert_stopped(watch(steps), by=4)


def test_key_order_does_not_make_a_call_new():
    orders = itertools.permutations({"a": 1, "b": 2, "c": 3}.items())
    assert_stopped(watch(("find", dict(order), "[]", False) for order in orders), by=4)


@pytest.mark.parametrize("word", ["cheap", "дешёвый"])
def test_rewording_a_request_to_no_effect_is_stopped(detector, word):
    steps = [("search", {"query": f"{word} " * n + "hotel"}, "[]", False) for n in range(20)]
    assert_stopped(watch(steps, detector), by=5)
    assert "rewording" in detector.reason


def test_one_error_for_every_call_is_stopped(detector):
    steps = [("fetch", {"page": n}, "Bad credentials", True) for n in range(99)]
    assert_stopped(watch(steps, detector), by=24)
    assert "errors seen before" in detector.reason


def rounds(failing):
    for number, count in enumerate(failing):
        yield edit(number)
        yield check(f"{count} failing", is_error=count > 0)


HEALTHY = {
    "failures fall": list(rounds(range(40, 0, -1))),
    "tests keep passing": list(rounds([5, 4, 3, 2, 1] + [0] * 40)),
    "numbered items": [lookup(n) for n in range(1000)],
    "one call pages on": [("next", {}, f"row {n} of 500", False) for n in range(500)],
    "many files": [("write", {"path": f"{n}.txt", "text": "x"}, "saved", False) for n in range(50)],
    "a grid": [("link", [a, b], "ok", False) for a in range(9) for b in range(9)],
    "both directions": [("link", p, "ok", False) for n in range(30) for p in ([n, -1], [-1, n])],
    "symbols": [("react", chr(0x1F600 + n), "ok", False) for n in range(30)],
    "empty searches": [("search", {"query": f"name{n}"}, "[]", False) for n in range(50)],
    "each error is new": [check(f"No module named m{n}") for n in range(50)],
    "timing variants": [("time", "run" + " -O" * n, f"{40 - n} ms", False) for n in range(30)],
    "a long file grows": [("write", "line " * n, "saved", False) for n in range(500, 550)],
}


@pytest.mark.parametrize("work", HEALTHY)
def test_healthy_work_is_left_alone(detector, work):
    assert set(watch(HEALTHY[work], detector)) == {"ok"}


def test_a_failing_test_may_be_rerun_after_each_of_five_different_edits(detector):
    assert "stop" not in watch(rounds([1] * 5), detector)


def test_edits_that_never_change_the_failure_are_stopped_in_the_end(detector):
    assert_stopped(watch(rounds([1] * 50), detector), by=18)


def test_a_worker_that_recovers_is_warned_afresh_before_any_stop():
    detector = StuckDetector()
    cycle = itertools.cycle([lookup("a"), lookup("b"), lookup("c")])
    while detector.observe(*next(cycle)) == "ok":
        pass
    assert watch([next(cycle)], detector) == ["warn"]
    assert watch([lookup(n) for n in range(3)], detector) == ["ok"] * 3
    assert watch([blocked(lookup(0)), blocked(lookup(1))], detector) == ["ok", "warn"]
    assert set(watch([lookup(n) for n in range(3, 99)], detector)) == {"ok"}


@pytest.mark.parametrize(
    "args", [None, 10**30, 1.5, "\ud800", [[], {}], {"text": "é" * 10**6}], ids=type
)
def test_any_json_value_and_any_text_can_be_observed(args):
    assert_stopped(watch([("tool", args, "\udcff\0" + "1" * 16_000, False)] * 9), by=4)


def test_every_stop_follows_a_warning_and_never_a_new_result():
    stops = 0
    for seed in range(500):
        rng = random.Random(seed)
        variety, failing = rng.choice([2, 5, 20, 200]), rng.random()
        steps = [
            (
                rng.choice("ab"),
                "word " * rng.randrange(variety),
                str(rng.randrange(variety)),
                rng.random() < failing,
            )
            for _ in range(100)
        ]
        verdicts = watch(steps)
        if verdicts[-1] == "stop":
            stops += 1
            *earlier, last = (step[2] for step in steps[: len(verdicts)])
            assert "warn" in verdicts, seed
            assert last in earlier, seed
    assert 100 < stops < 500


@pytest.mark.slow
def test_memory_is_bounded_however_long_the_run_and_large_the_calls():
    rng = random.Random(0)
    detector = StuckDetector()
    for number in range(2000):
        args, result = (rng.randbytes(rng.choice([5, 900, 8000])).hex() for _ in range(2))
        detector.observe(f"tool{number}", args, result, rng.random() < 0.3)
        assert len(pickle.dumps(detector)) < 10_000
