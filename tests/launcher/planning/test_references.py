import pytest

from tests.support import plan, write_experiment
from workloads.spec import BadInput


def references(points):
    by_id = {point.id: point for point in points}
    return [by_id[point.reference] for point in points]


@pytest.mark.parametrize(
    ("swept", "key", "plainest"),
    [
        (["compile=true,false"], "compile", False),
        (["workload.attention=flash,auto,cudnn"], "workload.attention", "auto"),
        (["workload.attention=cudnn,flash"], "workload.attention", "cudnn"),
        (["profile=true,false"], "profile", False),
        (["workload=attention", "workload.backend=mine.kernel,flash"], "workload.backend", "flash"),
    ],
)
def test_methods_share_the_plainest_reference_and_add_no_row(swept, key, plainest):
    points = plan(*swept, "degree=1,2").points
    [reference] = {point.id: point for point in references([p for p in points if not p.skipped])}.values()
    assert (reference.labels[key], reference.n_gpus) == (plainest, 1)
    assert not any(point.added or point.lossy for point in points)
    assert len({point.baseline for point in points} - {None}) > 1


def test_each_work_has_its_own_until_a_key_is_priced():
    swept = "workload.steps=4,8", "dtype=bfloat16", "seed=1,2", "degree=2"
    assert all(point.reference == point.baseline for point in plan(*swept).points)

    points = plan(*swept, "+reference.workload.steps=20", "+reference.dtype=float32").points
    assert len(points) == 10
    for point, reference in zip(points, references(points), strict=True):
        config = reference.config
        assert (config["workload"]["steps"], config["dtype"], config["n_gpus"]) == (20, "float32", 1)
        assert config["seed"] == point.config["seed"] and reference.added and reference.id <= point.id
        assert point.lossy == ([] if point is reference else ["workload.steps", "dtype"])
        assert point.labels["dtype"] == point.config["dtype"]


def test_a_reference_that_the_sweep_holds_is_not_added():
    points = plan("workload.steps=4,8", "degree=1,2", "+reference.workload.steps=8").points
    assert [(p.reference, p.lossy, p.added) for p in points] == [
        *[("02-single", ["workload.steps"], False)] * 2,
        *[("02-single", [], False)] * 2,
    ]


def test_without_baselines_only_a_reference_that_was_asked_for_is_added():
    assert [point.reference for point in plan("degree=2,4", "baseline=false").points] == [None, None]
    points = plan("degree=2", "baseline=false", "+reference.workload.steps=30").points
    assert [(p.baseline, p.reference) for p in points] == [("00-single", "00-single"), (None, "00-single")]


def test_a_batch_that_grows_with_the_ranks_is_kept_and_a_timing_key_costs_no_quality():
    asked = "parallel=data", "degree=2", "workload.batch_size=${n_gpus}", "+reference.repeats=1"
    reference, _, point = plan(*asked).points
    assert (reference.config["workload"]["batch_size"], reference.config["repeats"]) == (2, 1)
    assert (point.reference, point.lossy) == (reference.id, [])


def test_an_experiment_may_price_another_model(tmp_path):
    write_experiment(tmp_path, [{"model": "flux_schnell"}], {"reference": {"model": "flux"}})
    reference, point = plan("experiment=test", config_dir=tmp_path).points
    assert (reference.labels["model"], point.reference, point.lossy) == ("flux", reference.id, ["model"])


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("+reference.workload.step=50", "did you mean workload.steps?"),
        ("+reference.workload.steps=0", r"\+reference.workload.steps: workload.steps=0 is out of range"),
        ("+reference.workload.steps=20,30", "takes one value"),
        ("+reference.workload.height=64", "another size"),
        ("+reference.parallel.ring=2", "one rank"),
        ("+reference.workload=attention", "its own workload"),
        ("+reference=50", "KEY=VALUE"),
    ],
)
def test_a_reference_that_cannot_be_is_refused(override, said):
    with pytest.raises(BadInput, match=said):
        plan(override)
