import pandas as pd

from results import load
from tests.results.made_up import MadeUp
from tests.support import released_project


def test_the_csv_says_what_was_computed(tmp_path):
    sweep = MadeUp(tmp_path, "degree=2", "seed=7", "workload.height=64,128", "dtype=bfloat16")
    sweep.merge().write()
    table = pd.read_csv(sweep.folder.results_csv)
    work = ["seed", "dtype", "workload.width", "workload.steps", "model.transformer.num_layers"]
    assert table[work].values.tolist() == [[7, "bfloat16", side, 10, 8] for side in (64, 64, 128, 128)]
    assert not {"workload.height.1", "model.steps", "model.dtype", "timeout", "launcher.name"} & {*table}


def test_a_workloads_own_column_keeps_its_name_and_value(tmp_path):
    sweep = MadeUp(tmp_path, "seed=7")
    sweep.finish("single", 1, columns={"seed": 99})
    assert list(load(tmp_path)["seed"]) == [99]


def test_a_released_folder_has_them_too(tmp_path):
    table = load(released_project(tmp_path) / "local")
    assert list(table["dtype"]) == ["float32"] * 4 and "model.steps" not in table
    assert table["workload.items"][0] == 10 and table["workload.width"][3] == 64
