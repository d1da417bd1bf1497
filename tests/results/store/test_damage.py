"""One damaged file costs one row, or gets one line with its path."""

import io
import json
import math
import os
import shutil
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import results
from launcher.cli import main
from results.store.files import FolderError, write_json
from results.store.records import JobKind
from tests.results.made_up import MadeUp
from tests.support import ROOT
from workloads.forecast.links import PROFILES, Curve, Measured, site_key
from workloads.probe.findings import finding
from workloads.registry import config_of

GONE, CUT = "the field is gone", "the file is cut"
VALUES = [GONE, CUT, None, True, 0, -1, 0.5, 3, 10**400, 1e308, 5e-324, math.nan, math.inf]
VALUES += ["", "ok", "running", "../x\0", [], [None], [[0.5]], {}, {"a": {}}]
VERBS = ("status", "report", "compare", "resume", "cancel")


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    """Sound folders of each kind, on a machine with no Slurm. `resume` stops before it starts ranks."""
    root = tmp_path_factory.mktemp("sound")
    real = MadeUp(root / "real", "parallel=ulysses,patch", "degree=2,4", "device=cpu")
    for slug, seconds in (("single", 2), ("ulysses2", 1), ("patch2-w1", 0.9)):
        real.finish(slug, seconds, picture=np.full((8, 8, 3), seconds), code={"shardsweep": "a"})
    real.fail("ulysses4", "oom", "rank 1: out of memory")
    real.folder.new_job(JobKind.LOCAL, [[point.id] for point in real.points])

    forecast = MadeUp(
        root / "forecast", "launcher=forecast", "launcher.link=nvlink", "degree=2,4", "device=cpu"
    )
    forecast.predict("single", 2)
    forecast.predict("ulysses2", 1, comm=0.1)
    link = Measured("probe", [Curve("send", 2, [1, 2], [0.1, 0.2], [0.0, 0.0])])
    site = {"link": asdict(link), "network": asdict(PROFILES["ethernet"]), "gpus_per_node": 8}
    write_json(forecast.folder.links_file, {"sites": {site_key(config_of(forecast.points[1])): site}})

    probe = MadeUp(root / "probe", "workload=probe", "n_gpus=1,2", "device=cpu")
    checks = [finding("speed", "matmul", tflops=1.0)]
    checks += [finding("links", "send", message_bytes=8, latency_s=0.1, bytes_per_s=80.0)]
    probe.finish("single", 1, tables={"probe": checks}, columns={"failed": 0}, report="fine")

    shutil.copytree(ROOT / "tests/fixtures/format-1", root / "slurm")
    shutil.rmtree(root / "slurm/points/01-ulysses2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(root))
        patch.setattr("launcher.verbs.resume.run_and_show", lambda *_, **__: 0)
        patch.setattr(Figure, "savefig", lambda *_, **__: None)  # nine tenths of a report's time
        yield root


def places(value, above=()):
    """The path of every field, however deep."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, inner in items for place in [(*above, key), *places(inner, (*above, key))]]


def damage(file, place, value):
    text = file.read_text()
    data = json.loads(text)
    holder = reduce(getitem, place[:-1], data)
    if value == GONE:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    file.write_text(text[: len(text) // 2] if value == CUT else json.dumps(data))


def run(verb, *folders):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        return main([verb, *map(str, folders)]), errors.getvalue()


def holds(sweeps, copy, name, place, value):
    """`name` is a file within `sweeps`. A traceback fails the test."""
    sound = sweeps / name.parts[0]
    folder, file = shutil.copytree(sound, copy / sound.name), copy / name
    damage(file, place, value)
    try:
        table = results.load(folder)
    except FolderError as error:
        assert file.name == "plan.json" and str(file) in str(error)
    else:
        if "points" in name.parts:
            changed = table[table["status"] != results.load(sound)["status"]]
            assert set(changed["point"]) <= {file.parent.name}
    for verb in VERBS:
        others = [sweeps / "real", sweeps / "forecast"] if verb == "compare" else [None]
        for other in others:
            status, errors = run(verb, *filter(None, [other, folder]))
            assert errors.count("\n") == (status == 2)
            if "is damaged" in errors:
                assert str(file) in errors and "points" not in name.parts


@settings(
    max_examples=int(os.environ.get("DAMAGE_EXAMPLES", 30)),
    derandomize=True,
    phases=[Phase.generate],  # an example is one field already, and shrinking takes minutes
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_no_damaged_field_gives_a_traceback(sweeps, tmp_path_factory, data):
    name = data.draw(st.sampled_from(sorted(file.relative_to(sweeps) for file in sweeps.rglob("*.json"))))
    place = data.draw(st.sampled_from(places(json.loads((sweeps / name).read_text()))))
    holds(sweeps, tmp_path_factory.mktemp("damaged"), name, place, data.draw(st.sampled_from(VALUES)))


@pytest.mark.parametrize(
    ("name", "place", "value", "reason"),
    [
        (
            "real/points/01-ulysses2/rank1.json",
            ["latencies_s"],
            0.5,
            "rank1.json is damaged: Expected `array`",
        ),
        ("real/points/01-ulysses2/rank1.json", ["latencies_s", 2], math.nan, "`$.latencies_s[2]`"),
        ("real/points/01-ulysses2/rank1.json", ["disagreement"], math.nan, "`$.disagreement`"),
        (
            "real/points/01-ulysses2/rank1.json",
            ["rank"],
            0,
            "rank 1: rank1.json is damaged: it is the record",
        ),
        ("real/points/02-ulysses4/ending.json", ["status"], "ok", "ending.json is damaged"),
        (
            "forecast/points/01-ulysses2/rank0.json",
            ["columns", "forecast_latency_s"],
            0,
            "forecast_latency_s",
        ),
        ("probe/points/00-single/rank0.json", ["tables", "probe", 0, "section"], GONE, "`section`"),
    ],
)
def test_a_damaged_record_fails_its_row(sweeps, tmp_path, name, place, value, reason):
    kind, _, point, _ = name.split("/")
    folder = shutil.copytree(sweeps / kind, tmp_path / kind)
    damage(tmp_path / name, place, value)
    [failed] = results.load(folder).query("status == 'failed'").itertuples()
    assert failed.point == point and reason in failed.reason


@pytest.mark.parametrize(
    ("verb", "name", "place", "value", "cause"),
    [
        ("status", "slurm/jobs/002-batch/job.json", ["name"], CUT, "cut short"),
        ("cancel", "slurm/jobs/002-batch/job.json", ["tasks", 0, 0], "gone", "has no point 'gone'"),
        ("report", "real/plan.json", ["points", 0], GONE, "has no baseline '00-single'"),
        ("status", "real/plan.json", ["points", 1, "id"], "../x", "`$.points[1].id`"),
        ("cancel", "real/plan.json", ["points", 0, "config", "launcher", "name"], "pbs", "launcher.name=pbs"),
        ("resume", "real/plan.json", ["points", 4, "config", "timeout"], "long", "`$.timeout`"),
        ("resume", "forecast/links.json", ["sites"], [], "Expected `object`"),
    ],
)
def test_any_other_damaged_file_is_named(sweeps, tmp_path, verb, name, place, value, cause):
    kind = name.partition("/")[0]
    folder = shutil.copytree(sweeps / kind, tmp_path / kind)
    damage(tmp_path / name, place, value)
    status, errors = run(verb, folder)
    assert status == 2 and errors.startswith(f"error: {tmp_path / name} is damaged") and cause in errors


@pytest.mark.download
def test_a_sound_plan_of_every_workload_is_accepted(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "workload=diffusion,attention,audio_train,generate,probe", "degree=2")
    assert run("status", sweep.path) == (0, "")


def test_a_workloads_own_columns_may_hold_any_json(sweeps, tmp_path):
    folder = shutil.copytree(sweeps / "real", tmp_path / "real")
    damage(folder / "points/01-ulysses2/rank0.json", ["columns"], {"loss": math.nan, "shape": [1, 2]})
    row = results.load(folder).iloc[1]
    assert row["status"] == "ok" and row["shape"] == "[1, 2]"
