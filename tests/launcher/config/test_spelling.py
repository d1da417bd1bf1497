"""Text keeps its spelling, and numbers stay numbers, wherever they are typed."""

import pytest

from tests.support import plan

TEXTS = ["2024_01", "0123", "1.10", "1e3", "off", "no", "True", "0x1F", "+5", "30:00"]


def write(folder, name, text):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)


def texts_of(point):
    config = point.config
    return {config["launcher"]["account"], config["env"]["A"], config["workload"]["prompt"]}


@pytest.mark.parametrize("key", ["launcher.account", "env.A", "workload.prompt"])
@pytest.mark.parametrize("form", ["{}", "choice({})"])
def test_swept_on_the_command_line(key, form):
    points = plan("launcher=slurm", f"{key}={form.format(','.join(TEXTS))}").points
    assert [point.labels[key] for point in points] == TEXTS


def test_inside_a_mapping_or_a_list_on_the_command_line():
    (point,) = plan("launcher=slurm", "+env={A:1.10}", "launcher.srun_args=[-N,1_0,--mpi=pmix]").points
    assert point.config["env"] == {"A": "1.10"}
    assert point.config["launcher"]["srun_args"] == ["-N", "1_0", "--mpi=pmix"]


def test_in_an_experiment(tmp_path):
    grids = "".join(f"  - launcher.account: {t}\n    env.A: {t}\n    workload.prompt: {t}\n" for t in TEXTS)
    write(tmp_path, "experiment/ours.yaml", "common: {launcher: slurm}\ngrids:\n" + grids)
    points = plan("experiment=ours", config_dir=tmp_path).points
    assert [texts_of(point) for point in points] == [{text} for text in TEXTS]


@pytest.mark.parametrize("text", TEXTS[:6])
def test_in_a_site_file(tmp_path, text):
    site = f"launcher:\n  account: {text}\nenv:\n  A: {text}\n  ON: 1\nworkload:\n  prompt: {text}\n"
    write(tmp_path, "site/ours.yaml", site)
    (point,) = plan("site=ours", "launcher=slurm", config_dir=tmp_path).points
    assert texts_of(point) == {text} and point.config["env"]["ON"] == "1"


def test_in_a_scripts_arguments(tmp_path):
    keys = f"path: {__file__}\nvars: {{version: 1.10, n: 2}}\nargs: [1.10, yes, 007, 'v${{..vars.version}}']"
    write(tmp_path, "workload/ours.yaml", "defaults: [script, _self_]\n" + keys)
    workload = plan("workload=ours", config_dir=tmp_path).points[0].config["workload"]
    assert workload["args"] == ["1.10", "yes", "007", "v1.10"] and workload["vars"]["n"] == 2


def test_keys_that_are_not_text_take_the_value(tmp_path):
    write(tmp_path, "workload/ours.yaml", "target: a.B\ncheck: no\nsize: 1_000\nrate: 1.10\nfast: false")
    grid = "workload: ours, launcher: slurm, seed: 010, profile: on, workload.fast: yes"
    write(tmp_path, "experiment/ours.yaml", f"grids: [{{{grid}, +launcher.sbatch.requeue: no}}]")
    config = plan("experiment=ours", "+workload.scale=2.50", config_dir=tmp_path).points[0].config
    workload = [config["workload"][key] for key in ("check", "size", "rate", "fast", "scale")]
    assert workload == [False, 1000, 1.1, True, 2.5]
    assert (config["seed"], config["profile"], config["launcher"]["sbatch"]) == (10, True, {"requeue": False})
