"""Site files as people save them, and files that are too large or have no end."""

import re

import pytest

from tests.support import plan
from workloads.spec import BadInput

HEADER = "# @package _global_\n"
BODY = "defaults:\n  - override /launcher: slurm\nlauncher:\n  partition: gpu\n"
PARAMS = "hydra:\n  sweeper:\n    params:\n      degree: 2,4\n      +env.B: 1.10\n"


def planned(folder, files, *overrides):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return plan(*overrides, "baseline=false", config_dir=folder).points


SAVED = {
    "bom": ("ours.yaml", (HEADER + BODY).encode("utf-8-sig")),
    "utf-16": ("ours.yaml", (HEADER + BODY).replace("\n", "\r\n").encode("utf-16")),
    "dashes": ("ours.yaml", "---\n" + HEADER + BODY),
    "comment": ("ours.yaml", "# Our cluster\n\n" + HEADER + BODY),
    "no header": ("ours.yaml", BODY),
    "only the launcher's keys": ("ours.yaml", "defaults:\n  - override /launcher: slurm\npartition: gpu"),
    "yml": ("ours.yml", HEADER + BODY),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_site_file_is_read_however_it_was_saved(tmp_path, way):
    name, content = SAVED[way]
    (point,) = planned(tmp_path, {f"site/{name}": content}, "site=ours")
    assert (point.config["launcher"]["name"], point.config["launcher"]["partition"]) == ("slurm", "gpu")


def test_a_header_under_a_comment_counts_in_any_group(tmp_path):
    files = {"parallel/ours.yaml": "\ufeff---\n# Ours\n" + HEADER + "seed: 7"}
    assert planned(tmp_path, files, "parallel=ours")[0].config["seed"] == 7


def test_hydras_sweep_and_environment_are_honoured_under_the_command_line(tmp_path):
    files = {"site/a.yaml": BODY + PARAMS + "  job:\n    env_set:\n      A: off\n", "site/b.yaml": BODY}
    env = {"A": "off", "B": "1.10"}
    points = planned(tmp_path, files, "site=a,b")
    assert [(point.n_gpus, point.config["env"]) for point in points] == [(2, env), (4, env), (1, {})]
    assert [point.n_gpus for point in planned(tmp_path, files, "site=a", "degree=8")] == [8]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 1000))
FAULTS = {
    "empty": ("site", "", "ours.yaml is empty"),
    "header alone": ("site", HEADER, "ours.yaml is empty"),
    "hydra key": ("site", BODY + "hydra: {searchpath: [x]}", "hydra.searchpath is not .*--config-dir"),
    "hydra group": ("site", "defaults: [override /hydra/launcher: x]", "Could not find 'hydra/launcher/x'"),
    "wrong type": ("site", "seed: 1.10", "seed=1.10: .*Integer"),
    "own defaults": ("site", "defaults: [ours]", "site=ours: a file includes itself"),
    "own name": ("experiment", "grids: [experiment: ours]", "cannot include itself"),
    "own alias": ("experiment", "\ngrids: &a [*a]", r"line 2: \*a includes itself"),
    "nested": ("experiment", "[" * 1000 + "]" * 1000, "limit of 20 levels"),
    "nested by aliases": ("site", CHAIN, "limit of 20 levels"),
    "alias bomb": ("site", BOMB, "limit of 100,000 values"),
    "large": ("experiment", "#" * 1_000_001, "limit of 1,000,000"),
    "own limit": ("site", "max_nesting: 30", "give it on the command line"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_file_gets_one_line(tmp_path, fault):
    group, text, said = FAULTS[fault]
    with pytest.raises(BadInput, match=said) as refusal:
        planned(tmp_path, {f"{group}/ours.yaml": text}, f"{group}=ours")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "lowered"),
    [("#" * 1_000_001, []), ("a: " + "[" * 60 + "]" * 60, []), (f"a: {[1] * 300}", ["max_file_values=200"])],
    ids=["bytes", "nesting", "values"],
)
def test_a_files_limit_is_raised_as_its_refusal_says(tmp_path, text, lowered):
    files = {"workload/ours.yaml": "target: a.B\n" + text}
    with pytest.raises(BadInput) as refusal:
        planned(tmp_path, files, "workload=ours", *lowered)
    assert planned(tmp_path, files, "workload=ours", re.search(r"with (max_\w+=\d+)", str(refusal.value))[1])
