import json
from importlib.util import find_spec

import pandas as pd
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


SET = ['"OPEN", on a sign', "NA", "1984", "a café; at night"]
TABLE = pd.DataFrame({"Category": "Text", "Prompt": SET, "Note": ["", "two\nlines", "", ""]})
RECORDS = [{"tag": "text", "include": [{"class": "sign"}], "prompt": prompt} for prompt in SET]
JSON_LINES = "\n".join(map(json.dumps, RECORDS))
PUBLISHED = {
    "quoted.tsv": TABLE.to_csv(sep="\t", index=False),
    "unquoted.tsv": "Prompt\tCategory\n" + "".join(f"{prompt}\tText\n" for prompt in SET),
    "commas.csv": TABLE.to_csv(),
    "excel.CSV": "\ufeffMy prompts\r\n\r\n" + TABLE.to_csv(sep=";", index=False, lineterminator="\r\n"),
    "one_column.csv": "\n".join(["caption", *SET]),
    "table.txt": TABLE.to_csv(sep="\t", index=False),
    "lines.jsonl": JSON_LINES,
    "fenced.jsonl": f"```json\n{JSON_LINES}\n```",
    "lines.txt": JSON_LINES,
    "records.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(SET),
    "by_id.json": json.dumps(dict(enumerate(RECORDS))),
    "coco.json": json.dumps({"info": {"year": "2017"}, "annotations": [{"caption": text} for text in SET]}),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_set_as_it_is_published(tmp_path, name):
    assert workload(tmp_path / name, PUBLISHED[name].encode())["prompt_list"] == SET


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '[{"prompt_en": "a fox", "dimension": ["color"]}]'),
        ("a.csv", "prompt_en,dimension\na fox,color"),
    ],
)
def test_an_unusual_field_is_chosen_from_a_list(tmp_path, name, text):
    for more in ([], ["workload.prompt_field=prompt_zh"]):
        with pytest.raises(BadInput, match=r"set workload\.prompt_field to one of: prompt_en, dimension"):
            workload(tmp_path / name, text.encode(), *more)
    assert workload(tmp_path / name, text.encode(), "workload.prompt_field=prompt_en")["prompt_list"] == [
        "a fox"
    ]


@pytest.mark.parametrize("first", ['{"scene": "a fox"}', "[masterpiece] a fox", "text, logo, flat"])
def test_a_line_that_only_looks_like_data_is_a_prompt(tmp_path, first):
    assert workload(tmp_path / "a.txt", first.encode())["prompt_list"] == [first]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "id,prompt\n1,a fox, running", "Expected 2 fields in line 2"),
        ("a.csv", 'id,prompt\n1,"a fox\n2,a hen', "not a well-formed table"),
        ("a.csv", "a fox\na hen", "name the file .txt, if each line is a prompt"),
        ("a.tsv", "Category\tNote\nText\tx\nAnimals\ty", "one of: Category, Note"),
        ("a.json", '["a fox\\u0000"]', "prompt 1 has a control character"),
        ("a.csv", "prompt\n", "no prompts"),
        ("a.jsonl", '{"prompt": "a fox"}\n{"prompt": ', "not JSON .*line 2"),
    ],
)
def test_a_bad_set_gets_its_cause(tmp_path, name, text, cause):
    with pytest.raises(BadInput, match=cause):
        workload(tmp_path / name, text.encode())


def test_parquet_is_read_or_its_package_is_named(tmp_path):
    if find_spec("pyarrow"):
        assert (
            workload(tmp_path / "a.parquet", TABLE.assign(image=b"\xff").to_parquet())["prompt_list"] == SET
        )
    else:
        with pytest.raises(BadInput, match="needs pyarrow"):
            workload(tmp_path / "a.parquet", b"PAR1")


def test_the_shipped_prompts_are_of_scenes_that_the_mini_model_learnt():
    prompts = plan("workload.prompts=scenes").points[0].config["workload"]["prompt_list"]
    assert prompts == SHIPPED["scenes"].read_text().splitlines()
    assert len(set(prompts) & set(Scenes("cpu").prompts)) == 20


def test_a_plan_stores_its_prompts_once(tmp_path):
    planned = plan("workload.prompts=scenes,null", "degree=1,2", "seed=1,2")
    folder = SweepFolder.create(tmp_path, planned)
    assert folder.plan_file.read_text().count('"a green square"') == 1
    assert [point.config for point in folder.plan.points] == [point.config for point in planned.points]
