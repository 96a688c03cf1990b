from collections import Counter

import pytest

from simulation import simulate

pytestmark = pytest.mark.slow
ONCE_FAILED = (1656, 7618)


@pytest.mark.soak
def test_the_promises_hold_under_random_faults():
    seen = Counter()
    for seed in [*range(300), *ONCE_FAILED]:
        try:
            seen += simulate(seed)[1]
        except Exception as error:
            error.add_note(f"To replay it: python tests/simulation.py {seed}")
            raise
    assert seen.keys() >= {"crash", "death", "cancelled", "done", "usd", "steps"}
    assert seen.keys() >= {"fee_paid", "fell_back", "carried_on"}


def test_a_seed_replays_exactly():
    def story(seed):
        return [
            (
                event.type,
                event.elapsed,
                getattr(event, "worker", None),
                getattr(event, "cost", None),
            )
            for event in simulate(seed)[0]
        ]

    stories = [story(seed) for seed in range(6)]
    assert stories == [story(seed) for seed in range(6)]
    assert len({tuple(each) for each in stories}) == 6
