"""Nothing that is typed is dropped, and what is left empty is read as empty."""

import re

import pytest

from tests.support import plan
from workloads.spec import BadInput

SCRIPT = ("workload=script", f"workload.path={__file__}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+launcher.additional_parameters.reservation=perf", "+launcher.sbatch.NAME=VALUE"),
        ("+workload.foo.bar=1", "workload.foo is not a key"),
        ("++model.a.b.c=1,2", "model.a is not a key"),
        ("+foo.bar=1", "foo is not a key"),
        ("++launcher={pythn:x}", "did you mean launcher.python?"),
        ("++workload={foo:{bar:1}}", "workload.foo is not a key"),
        ("+cache.foo={}", "cache.foo is not a key"),
        ("+site.name=x", "choose one with site=NAME"),
        ("+model.pipeline.foo=1", "model.pipeline.foo is not an argument"),
        ("+launcher.partition.name=gpu", "launcher.partition"),
        ("+launcher.sbatch.signal=SIGUSR1@90", "it would kill the ranks"),
        ("+launcher.sbatch.sig=USR1", "it would kill the ranks"),
        ("launcher.whole_nodes=true", "needs launcher.gpus_per_node"),
        # So large that listing it would fail at once, and not fill the memory.
        ("seed=shuffle(range(1000000000000000))", "000,000 points, over the limit"),
        ("seed=sort(range(1000000000000000),reverse=true)", "000,000 points, over the limit"),
    ],
)
def test_refusals(override, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        plan("launcher=slurm", override)


def test_a_new_key_is_taken_if_something_refers_to_it():
    ours = "+my.steps=2,3", "workload.steps=${my.steps}", "+workload.side.x=64", "workload.height=${.side.x}"
    sizes = [(p.config["workload"]["steps"], p.config["workload"]["height"]) for p in plan(*ours).points]
    assert sizes == [(2, 64), (3, 64)]
    with pytest.raises(BadInput, match="my is not a key"):
        plan(*ours, "+my.step=4")


def test_the_first_of_a_users_own_names_is_told_of_the_plus():
    with pytest.raises(BadInput, match=re.escape("+workload.vars.v adds it")):
        plan(*SCRIPT, "workload.vars.v=1")


@pytest.mark.parametrize(
    "text", ["launcher:\n  setup:\n  sbatch:\nenv:\n", "setup:\nsbatch:\n", "launcher:\n"]
)
def test_a_heading_with_nothing_under_it_is_empty(tmp_path, text):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "ours.yaml").write_text(text)
    overrides = "launcher=slurm", "site=ours", "+launcher.sbatch.hold=true", "launcher.wrapper=null"
    config = plan(*overrides, config_dir=tmp_path).points[0].config
    assert [config["launcher"][key] for key in ("setup", "sbatch", "wrapper")] == [[], {"hold": True}, []]
