"""Two times are set against each other only if they have the same source and conditions."""

import os

import pytest

import shardsweep
from launcher.cli import main
from tests.results.made_up import MadeUp
from tests.results.ranking.test_code import GRID, winners
from tests.support import launcher

USUAL = {"conditions": {"threads": "1", "variables": "none"}, "columns": {"latency_source": "wall time"}}
CHANGES = {
    "source of latency (wall time there, pattern here)": {"columns": {"latency_source": "pattern"}},
    "threads (1 there, 2 here)": {"conditions": {"threads": "2", "variables": "none"}},
    "variables (none there, NCCL_ALGO=Tree here)": {"conditions": {"variables": "NCCL_ALGO=Tree"}},
    "torch (2.11.0 there, 2.16.0 here)": {"environment": {"torch": "2.16.0"}},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_row_that_was_timed_differently_is_checked_but_judged_apart(tmp_path, change):
    sweep = MadeUp(tmp_path / "a", *GRID)
    for slug, seconds in {"single": 10, "ulysses2": 6, "ring2": 1, "tensor2": 7}.items():
        sweep.finish(slug, seconds, **USUAL | (CHANGES[change] if slug == "ring2" else {}))
    row = sweep.merge().rows["02-ring2"]
    assert row["checked"] and row["reason"] == f"no speedup: its baseline differs in {change}"
    assert row.get("speedup") is None and row.get("reference_speedup") is None
    assert winners(sweep) == list(shardsweep.pick(sweep.path)["point"]) == ["01-ulysses2", "02-ring2"]


def test_variables_that_were_swept_on_purpose_compete(tmp_path):
    sweep = MadeUp(tmp_path / "a", "+env.OMP_NUM_THREADS=1,2")
    for point, threads in zip(sweep.points, (1, 2), strict=True):
        sweep.finish(point.id, 2 / threads, conditions={"threads": str(threads)})
    [best] = shardsweep.pick(sweep.path).to_dict("records")
    assert (best["rank_threads"], best["reference_speedup"]) == (2, 2)


def test_folders_with_other_sources_of_latency_are_neither_compared_nor_ranked_together(tmp_path, capsys):
    for name, seconds, source in (("a", 1, "pattern"), ("b", 10, "wall time")):
        MadeUp(tmp_path / name).finish("single", seconds, columns={"latency_source": source})
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    said = capsys.readouterr().out
    assert "1 other source" in said and "10.00×" not in said
    assert list(shardsweep.pick(tmp_path / "a", tmp_path / "b")["latency_s"]) == [1, 10]


@pytest.mark.long
def test_threads_that_are_exported_before_append_give_no_speedup(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os; print('took', 1 / int(os.environ['OMP_NUM_THREADS']), 'ms')"
    )
    keys = ["workload=script", f"workload.path={tmp_path}/train.py", "device=cpu", f"out={tmp_path}/out"]
    keys.append(r"workload.patterns={latency_s:'took (.*)'}")
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    launcher("-m", *keys, "threads=1,2", env=env)
    launcher(*keys, "threads=1", "n_gpus=2", "append=true", env=env | {"OMP_NUM_THREADS": "20"})
    table = shardsweep.load(tmp_path / "out")
    assert list(table["rank_threads"]) == [1, 2, 20] and list(table["latency_s"]) == [1e-3, 5e-4, 5e-5]
    assert table["speedup"].isna()[2] and "differs in threads (1 there, 20 here)" in table["reason"][2]
