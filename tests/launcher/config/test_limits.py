"""What is over a limit is refused before the work that it would cause."""

import pytest

from launcher.config.compose import Composer
from tests.support import plan
from workloads.spec import BadInput


def tenfold(reference, levels):
    return ["+env.A0=x", *(f"+env.A{n + 1}={reference.format(n) * 10}" for n in range(levels))]


@pytest.mark.parametrize("reference", ["${{env.A{}}}", "${{.A{}}}", "${{oc.select:env.A{},y}}"])
def test_interpolations_that_multiply_are_refused(reference):
    assert plan(*tenfold(reference, 2)).points[0].config["env"]["A2"] == "x" * 100
    with pytest.raises(BadInput, match=r"env.A3, .* limit of 1,000 values; .* max_file_values=10000"):
        plan(*tenfold(reference, 3), "max_file_values=1000")


def test_an_oversized_value_late_in_a_grid_is_refused_first(monkeypatch):
    composed, point = [], Composer.point
    monkeypatch.setattr(Composer, "point", lambda self, lines: composed.append(lines) or point(self, lines))
    with pytest.raises(BadInput, match="max_side=1000000"):
        plan("workload.height=64,1000000", "seed=range(50)")
    assert len(composed) == 1
