from collections import Counter

import pytest

from tests.support import plan, run_sweep
from workloads.spec import BadInput

CLEAN = """\
common:
  workload.prompt: a café's cat, [sitting]
  workload: {steps: 3}
grids:
  - parallel: ring
    degree: [2, 4]
  - parallel: tensor
    degree: 2
"""


def planned(tmp_path, content, *overrides):
    (tmp_path / "experiment").mkdir(exist_ok=True)
    (tmp_path / "experiment/mine.yaml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return plan("experiment=mine", *overrides, config_dir=tmp_path).points


def test_grids_are_joined_and_text_stays_text(tmp_path):
    points = planned(tmp_path, CLEAN)
    assert [point.id for point in points] == ["00-single", "01-ring2", "02-ring4", "03-tensor2"]
    assert points[3].config["workload"]["prompt"] == "a café's cat, [sitting]"
    assert points[3].config["workload"]["steps"] == 3


def test_the_command_line_has_the_last_word(tmp_path):
    points = planned(tmp_path, CLEAN, "degree=8", "workload.steps=5")
    assert [point.id for point in points] == ["00-single", "01-ring8", "02-tensor8"]
    assert {point.config["workload"]["steps"] for point in points} == {5}


@pytest.mark.parametrize(
    "content",
    [CLEAN.replace("\n", "\r\n"), CLEAN.encode("utf-8-sig"), CLEAN.encode("utf-16"), CLEAN.rstrip()],
    ids=["crlf", "bom", "utf-16", "no last newline"],
)
def test_a_file_as_other_editors_save_it_gives_the_same_plan(tmp_path, content):
    assert planned(tmp_path, content) == planned(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (CLEAN.replace("    degree: 2", "\tdegree: 2"), "line 8: a tab"),
        (CLEAN + "    degree: 4\n", "line 9: degree is given twice"),
        (CLEAN.replace("common:\n", "common:\n  workload.steps: 9\n"), "workload.steps is given twice"),
        ("", "is empty"),
        ("# to do\n", "is empty"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.replace("grids", "grid"), "the key `grid`"),
        ("grids: {degree: 2}", "a list of"),
        ("grids: [{degree: []}]", "degree has no values"),
        ("grids: [{degre: 2}]", "did you mean degree"),
    ],
)
def test_a_faulty_file_gives_the_line_and_cause(tmp_path, content, said):
    with pytest.raises(BadInput, match=said):
        planned(tmp_path, content)


@pytest.mark.parametrize("name", ["xdit_pixart", "xdit_pixart_mini"])
def test_the_xdit_benchmark_is_56_points_and_4_baselines(name):
    points = plan(f"experiment={name}").points
    assert not any(point.skipped for point in points)
    assert Counter((point.labels["parallel"], point.n_gpus) for point in points) == {
        ("single", 1): 4,
        ("ulysses", 8): 1,
        ("ulysses+ring", 8): 2,
        ("ring", 8): 1,
        ("tensor", 8): 1,
        ("patch", 8): 3,
        ("pipefusion+cfg", 8): 48,
    }


@pytest.mark.long
def test_the_scaled_down_benchmark_runs_at_its_extremes(tmp_path):
    narrowed = [
        "workload.height=512",
        "parallel.num_patches=32",
        "parallel.warmup_steps=1",
        "workload.steps=2",
    ]
    sweep = run_sweep(tmp_path, "experiment=xdit_pixart_mini", *narrowed, "device=cpu")
    assert list(sweep.table["status"]) == ["ok"] * 10
    assert sweep.table["checked"].all()
