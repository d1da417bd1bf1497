"""Which settings are proposed, for made-up outcomes."""

from launcher.search import sampling
from launcher.search.sampling import Outcome
from launcher.search.space import Dimension, Order, Space


def dimension(key, size, order=Order.NUMBERS):
    return Dimension(key, tuple(f"{key}={value}" for value in range(size)), order)


def test_running_out_of_memory_bounds_only_the_key_that_caused_it():
    space = Space([dimension("batch", 4), dimension("offload", 3)])
    too_large = Outcome(too_large=True)
    assert len(sampling.open_settings(space, {(2, 0): too_large})) == 11, "no key is known to take memory"
    left = sampling.open_settings(space, {(1, 0): Outcome(1.0), (2, 0): too_large})
    assert (3, 0) not in left and {(2, 1), (3, 1)} <= set(left)


def test_optuna_comes_near_the_best_in_a_quarter_of_the_runs():
    space = Space([dimension("batch", 7), dimension("workers", 5), dimension("mode", 3, Order.NONE)])

    def outcome(setting, best_workers):
        batch, workers, mode = setting
        if batch > 3 + mode:
            return Outcome(too_large=True)
        return Outcome(-(1 + mode / 4) * 2**batch / (2**batch + 8) / (1 + (workers - best_workers) ** 2 / 8))

    found_best = 0
    for best_workers in range(5):
        outcomes, most = {}, sampling.most_runs(space)
        while len(outcomes) < most:
            for setting in sampling.propose(space, outcomes, most - len(outcomes)):
                assert setting not in outcomes
                outcomes[setting] = outcome(setting, best_workers)
        assert len(outcomes) == 26
        found_best += min(outcomes, key=lambda setting: outcomes[setting].score) == (5, best_workers, 2)
    assert found_best >= 4, "random settings would find it about once"
