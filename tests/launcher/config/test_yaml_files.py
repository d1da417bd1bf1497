"""An unquoted time stays text in our files, and in no one else's."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from omegaconf import OmegaConf

from launcher.config import compose
from tests.support import plan
from workloads.spec import BadInput

SITE = "# @package launcher\ntime: 30:00\npoint_s: 1e2\nmax_jobs: 0x10\n"


def write(folder, name, text):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)


def site_of(*overrides, config_dir=None):
    return plan("launcher=slurm", *overrides, config_dir=config_dir).points[0].config["launcher"]


def test_other_numbers_in_a_site_file_are_read_as_hydra_reads_them(tmp_path):
    write(tmp_path, "site/ours.yaml", SITE)
    site = site_of("site=ours", config_dir=tmp_path)
    assert (site["time"], site["max_jobs"], site["point_s"]) == ("30:00", 16, 100)


def test_a_site_file_in_our_own_folder_keeps_its_time(tmp_path, monkeypatch):
    monkeypatch.setattr(compose, "CONF", shutil.copytree(compose.CONF, tmp_path / "conf"))
    write(compose.CONF, "site/ours.yaml", SITE)
    assert site_of("site=ours")["time"] == "30:00"


def test_an_experiment_keeps_its_time(tmp_path):
    write(tmp_path, "experiment/ours.yaml", "grids:\n  - launcher.time: 30:00\n")
    assert site_of("experiment=ours", config_dir=tmp_path)["time"] == "30:00"


def test_pyyaml_is_unchanged_for_another_thread_while_we_plan(tmp_path):
    write(tmp_path, "site/ours.yaml", SITE + "sbatch:\n" + "".join(f"  key{n}: 1:00\n" for n in range(100)))
    seen = set()
    with ThreadPoolExecutor(1) as pool:
        planning = pool.submit(site_of, "site=ours", config_dir=tmp_path)
        while not planning.done():
            seen.add(yaml.safe_load("30:00"))
    assert planning.result()["time"] == "30:00"
    assert seen == {1800} and OmegaConf.create("time: 30:00").time == 1800


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time: 1\ntime: 2\n", "ours.yaml, line 3: time is given twice"),
        ("time: [\n", "ours.yaml"),
        ("5\n", "KEY: VALUE"),
    ],
)
def test_a_broken_site_file_gets_one_line(tmp_path, text, message):
    write(tmp_path, "site/ours.yaml", "# @package launcher\n" + text)
    with pytest.raises(BadInput, match=message) as refusal:
        site_of("site=ours", config_dir=tmp_path)
    assert "\n" not in str(refusal.value)
