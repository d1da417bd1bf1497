"""docs/models.md against the planner and the configs."""

import re

import pytest

from tests.support import ROOT, plan
from tests.workloads.diffusion.models.local import config_of
from workloads.config import ModelSpec
from workloads.diffusion.geometry import geometry_of

PAGE = ROOT / "docs/models.md"
MODELS = sorted(path.stem for path in (ROOT / "conf/model").glob("*.yaml") if "_mini" not in path.stem)


def table(heading):
    """The first table under a heading, as a dict of rows by their first cell."""
    lines = re.search(r"(\|.*\n)+", PAGE.read_text().split(f"## {heading}\n")[1])[0].splitlines()
    header, _, *rows = [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


@pytest.mark.parametrize("model", MODELS)
def test_the_support_table_says_what_the_planner_does(model):
    row = table("Strategies")[model]
    points = plan(f"model={model}", "parallel=all", "n_gpus=2", "workload.batch_size=2").points
    runs = {point.labels["parallel"] for point in points if not point.skipped} - {"single"}
    assert {axis for axis, cell in row.items() if cell == "yes"} == runs


@pytest.mark.parametrize("model", MODELS)
def test_the_table_of_defaults_is_true(model):
    config = config_of(f"model={model}")
    workload, sizes = config["workload"], geometry_of(ModelSpec.of(config["model"]))
    expected = {
        "Blocks": str(sizes.blocks),
        "Heads": str(sizes.heads),
        "Height × width": f"{workload['height']} × {workload['width']}",
        "Steps": str(workload["steps"]),
        "Guidance": f"{workload['guidance']:g}",
        "Text tokens": str(workload["text_tokens"] or "none"),
    }
    assert table("Defaults")[model].items() >= expected.items()
