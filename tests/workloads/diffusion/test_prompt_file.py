import pytest

from results.store.folder import SweepFolder
from tests.support import plan
from workloads.diffusion.prompt_file import SHIPPED
from workloads.diffusion.scenes.draw import Scenes
from workloads.spec import BadInput

PROMPTS = ["a café, at ${night}", "#2: 猫"]
CLEAN = "\n".join(PROMPTS)


def workload(path, content, *more):
    path.write_bytes(content)
    return plan(f"workload.prompts={path}", *more).points[0].config["workload"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        f"\ufeff{CLEAN}\n".replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\xa0"),
        f"\n {CLEAN} \n\n".replace("\n#", "\t\n \n#"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, text):
    found = workload(tmp_path / "prompts.txt", text.encode(), "model=sd3_mini")
    assert (found["prompt"], found["prompt_list"], found["decode"]) == (PROMPTS[0], PROMPTS, True)


@pytest.mark.parametrize(
    ("content", "more", "said"),
    [
        (b"fox\ncaf\xe9\n", [], "line 2 is not UTF-8"),
        ("fox".encode("utf-16"), [], "line 1 is not UTF-8"),
        ("fox".encode("utf-16-le"), [], "line 1 has a control character"),
        (b" \n\n", [], "no prompts"),
        (b"a\nb\nc", ["max_prompts=2"], "raise it with max_prompts=3"),
        (b"fox", ["workload.prompt=hen"], "not both"),
        (b"fox", ["workload.decode=false"], "compares pictures"),
        (b"fox", ["workload.prompts=nowhere.txt"], "nowhere.txt: there is no such file"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, content, more, said):
    with pytest.raises(BadInput, match=said):
        workload(tmp_path / "prompts.txt", content, *more)


def test_the_shipped_prompts_are_of_scenes_that_the_mini_model_learnt():
    prompts = plan("workload.prompts=scenes").points[0].config["workload"]["prompt_list"]
    assert prompts == SHIPPED["scenes"].read_text().splitlines()
    assert len(set(prompts) & set(Scenes("cpu").prompts)) == 20


def test_a_plan_stores_its_prompts_once(tmp_path):
    planned = plan("workload.prompts=scenes,null", "degree=1,2", "seed=1,2")
    folder = SweepFolder.create(tmp_path, planned)
    assert folder.plan_file.read_text().count('"a green square"') == 1
    assert [point.config for point in folder.plan.points] == [point.config for point in planned.points]
