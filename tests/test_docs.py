"""The commands and links in the README and the docs."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageChops

import shardsweep
from docs import tables
from launcher import verbs
from launcher.cli import main
from launcher.config import key_tables
from tests.support import ROOT
from workloads.deploy import recipe

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need the user's own files or a download; the tests of each feature run their like.
ELSEWHERE = ("checkpoint=", "vars.model=", "train.py", "site=NAME", "model=mine", "workload=mlp", "generate")
ELSEWHERE += ("forecast=sweeps", "link=sweeps", "prompts.txt", "recipe=")


def blocks(page, language):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.M | re.S)


def commands():
    """Yield each shardsweep command in the pages' shell blocks as (page, text, arguments)."""
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            command = re.match(r"\s*(?:\S*python -m launcher|shardsweep) (.*?)(?: +(?:>|\|).*)?$", line)
            if command and "KEY=VALUE" not in line:
                yield page, command[1], shlex.split(command[1], comments=True)


def sweeps():
    for page, text, argv in commands():
        if argv[0] not in verbs.NAMES and not any(part in text for part in ELSEWHERE):
            yield pytest.param(argv, id=f"{page.stem}: {text}")


def uses_of_verbs():
    for page, text, argv in commands():
        if argv[0] in verbs.NAMES:
            yield pytest.param(argv, id=f"{page.stem}: {text}")


@pytest.mark.parametrize("argv", list(uses_of_verbs()))
def test_a_documented_verb_takes_its_options(argv):
    verbs.parser_of(argv[0]).parse_intermixed_args(argv[1:])


@pytest.mark.parametrize("argv", list(sweeps()))
def test_a_documented_sweep_plans(argv, tmp_path, monkeypatch, capsys):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "my_conf/experiment").mkdir(parents=True)
    (tmp_path / "my_conf/experiment/split.yaml").write_text(blocks(ROOT / "docs/config.md", "yaml")[0])
    monkeypatch.chdir(tmp_path)
    assert main([*argv, "dry_run=true"]) == 0, capsys.readouterr().err


def in_shell(block, folder):
    """Run a page's shell block on the CPU, with this Python's programs."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(["bash", "-ec", block], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.long
def test_the_readmes_walk_from_tuning_to_the_next_night(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for block in blocks(PAGES[0], "sh")[-4:]:
        # Two ranks are forced, so that the recipe splits the pipeline. A busy machine must not fail compare.
        quicker = "n_gpus=2 threads=1 repeats=2 cache.interval=3 cache=none,taylor"
        block = block.replace("--max-gpus 2", quicker)
        done = in_shell(block.replace("--gate", "--threshold 1000 --format json --gate"), tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
    winner = recipe.read(tmp_path / "sweeps/tuned/recipe.yaml")
    assert winner.ranks == 2
    compared = json.loads(done.stdout[done.stdout.index("{") :])
    assert winner.point in [point["old_point"] for point in compared["points"]] and not compared["only_new"]
    tuned = tmp_path / "sweeps/tuned/points" / winner.point / "image.png"
    assert ImageChops.difference(Image.open(tmp_path / "fox.png"), Image.open(tuned)).getbbox() is None


@pytest.mark.long
def test_the_walk_from_a_question_to_a_decision(tmp_path):
    said = []
    for block in blocks(ROOT / "docs/choosing.md", "sh"):
        done = in_shell(block, tmp_path)
        assert done.returncode == ("exits with 1" in block), done.stdout + done.stderr
        said.append(done.stdout)
    _, decision, misses, *_ = said
    assert re.search(r"Pick \d+-\w+ workload.steps=(8|12)\. .* per 1,000 samples", " ".join(decision.split()))
    assert "is over the limit of 10.0 ms" in " ".join(misses.split())
    worst = shardsweep.load(tmp_path / "sweeps/choice").groupby("workload.steps")["worst_psnr_db"]
    assert worst.max()[3] < 18 < worst.min()[8]
    assert "The worst of 4" in (tmp_path / "sweeps/choice/report.html").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


def test_every_table_of_keys_and_columns_is_in_the_manual():
    generated = {table["call"] for page in PAGES for table in tables.TABLE.finditer(page.read_text())}
    expected = {f"launcher.config.key_tables:markdown {name}" for name in key_tables.NAMES}
    assert generated >= {"results.columns:as_markdown", *expected}


def test_the_generated_tables_are_current():
    texts = {page.name: page.read_text() for page in PAGES}
    outdated = [name for name, text in texts.items() if tables.with_current_tables(text) != text]
    assert outdated == [], "A key or a column has changed. Run `make docs`."


def test_a_table_that_was_edited_by_hand_is_restored():
    page = tables.with_current_tables((ROOT / "docs/results.md").read_text())
    edited = page.replace("| `latency_s` | float64 |", "| `latency_s` | string |")
    assert edited != page and tables.with_current_tables(edited) == page


def test_ci_runs_the_test_command_of_the_readme():
    assert re.search(r"^make test +#", blocks(PAGES[0], "sh")[0], re.M)
    assert "make test" in (ROOT / ".ci/run").read_text().splitlines()


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:launcher|parallel|results|workloads|tests)/[a-z0-9_/.-]+)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
