"""The warning that a point will outlast its timeout."""

import re

import pytest

from launcher.cli import main
from tests.support import plan
from workloads.diffusion.spec import DiffusionSpec

WAN_14B = ["model=wan", *(f"model.transformer.{key}" for key in ("num_layers=40", "num_attention_heads=40"))]
WAN_14B += ["model.transformer.ffn_dim=13824"]


def test_the_plan_warns_of_wan_14b_and_its_advice_ends_the_warning(tmp_path, capsys):
    def said(out, *more):
        assert main(["-m", *WAN_14B, "degree=1,8", "dry_run=true", f"out={tmp_path / out}", *more]) == 0
        return capsys.readouterr().out

    warning = re.search(r"note: 00-single will probably outlast timeout.*Set (timeout=\d+)", said("a"))
    assert "outlast" not in said("b", warning[1])


@pytest.mark.parametrize(("model", "seconds", "tflops"), [("pixart", 0.558, 461), ("flux", 3.52, 592)])
def test_the_estimate_is_near_the_arithmetic_that_was_measured(model, seconds, tflops):
    """The figures are those of docs/performance.md."""
    config = plan(f"model={model}").points[0].config
    assert DiffusionSpec.flops(config) == pytest.approx(seconds * tflops * 1e12, rel=0.15)
