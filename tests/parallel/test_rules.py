import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallel.layout import AXES, Layout, cut, shares
from parallel.rules import Limits, nearest, valid_layouts, why_not

limits = st.builds(
    Limits,
    axes=st.just(AXES[:-1]),
    heads=st.integers(1, 12),
    blocks=st.integers(1, 9),
    rows=st.integers(1, 9),
    columns=st.integers(1, 3),
    batch=st.integers(1, 4),
    without_cfg=st.sampled_from([None, "it has none"]),
    whole_latent=st.sampled_from([None, "it draws noise"]),
)


def test_stages_are_balanced():
    assert shares(28, 8) == [4, 4, 4, 4, 3, 3, 3, 3]


@given(st.integers(0, 50), st.integers(1, 9), st.integers(1, 4), st.integers(0, 5))
def test_a_cut_covers_everything_once_in_whole_units(units, parts, unit, start):
    whole = range(start, start + units * unit)
    pieces = cut(whole, parts, unit)
    assert [token for piece in pieces for token in piece] == list(whole)
    assert {len(piece) for piece in pieces} <= {units // parts * unit, -(-units // parts) * unit}


@given(limits, st.sampled_from([1, 2, 3, 4, 6]))
def test_the_search_finds_exactly_the_layouts_that_the_rules_allow(limits, size):
    divisors = [n for n in range(1, size + 1) if size % n == 0]
    candidates = (Layout(*d) for d in itertools.product(divisors, repeat=7) if math.prod(d) == size)
    allowed = {layout.canonical() for layout in candidates if not why_not(layout, limits)}
    assert sorted(map(str, valid_layouts(size, limits))) == sorted(map(str, allowed))


@given(limits, st.dictionaries(st.sampled_from(AXES), st.integers(2, 5), min_size=1, max_size=2))
def test_every_suggestion_can_run(limits, degrees):
    assert not any(why_not(layout, limits) for layout in nearest(Layout(**degrees), limits))


@pytest.mark.parametrize("other", ["ulysses", "ring", "tensor", "pipefusion"])
def test_an_unsupported_pair_is_named(other):
    reason = why_not(Layout(patch=2, **{other: 2}), Limits(axes=AXES))
    assert "cannot be combined" in reason
    assert other in reason


def test_knobs_that_a_layout_does_not_use_are_dropped():
    options = {"sync_mode": "sync_gn", "num_patches": 4, "warmup_steps": 2}
    assert Layout(ring=2, **options).canonical() == Layout(ring=2)
    assert Layout(patch=2, **options).canonical() == Layout(
        patch=2, sync_mode="corrected_async_gn", warmup_steps=2
    )
    assert Layout(patch=2, sync_mode="full_sync", warmup_steps=2).canonical().warmup_steps is None
    assert Layout(pipefusion=3).canonical() == Layout(pipefusion=3, num_patches=3, warmup_steps=1)
