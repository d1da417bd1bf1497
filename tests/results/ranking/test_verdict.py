import io

import numpy as np
import pytest
from rich.console import Console

from results.display import terminal
from results.ranking import verdict
from results.ranking.tasks import task_groups
from results.tables import stats
from tests.results.made_up import MadeUp


def printed(sweep):
    console = Console(file=io.StringIO(), width=10_000)
    terminal.print_results(console, sweep.merge())
    return console.file.getvalue()


def prose(sweep):
    return " ".join(printed(sweep).split())


def contest(sweep, ranks):
    [group] = task_groups(sweep.merge())
    [found] = [found for found in verdict.contests(group) if found.ranks == ranks]
    return found


def winners(found):
    return {choice.kind: choice.row["point"] for choice in found.choices}


@pytest.fixture
def sweep(tmp_path):
    made = MadeUp(tmp_path / "sweep", "parallel=ulysses,ring,tensor,cfg,patch,pipefusion", "degree=2")
    made.finish("single", 1.0)
    return made


def test_exact_and_lossy_layouts_each_have_a_winner(sweep):
    sweep.finish("ulysses2", 0.7)
    ring = sweep.finish("ring2", 0.6)
    sweep.finish("patch2-w1", 0.55, error=0.01)
    pipefusion = sweep.finish("pipefusion2-m2-w1", 0.5, error=0.03)

    assert winners(contest(sweep, 2)) == {"exact": ring, "lossy": pipefusion}
    assert (
        f"2 ranks, exact: {ring} is the fastest of 2. It takes 600.0 ms (a speedup of 1.67×) and peaks at "
        f"1.0 GB. 2 ranks, lossy: {pipefusion} is the fastest of 2. It takes 500.0 ms (a speedup of 2.00×) "
        "and peaks at 1.0 GB. Against the reference, it has an error of 3.0e-02. "
    ) in prose(sweep)
    assert "2 ranks: 2 other points cannot win (2 pending)." in prose(sweep)
    assert printed(sweep).endswith(f"Summary: {sweep.path}/summary.csv\n")


def test_rows_tie_with_the_winner_only_if_their_intervals_overlap_its_own(sweep):
    sweep.finish("ulysses2", 0.60, spread=0.02)
    ring = sweep.finish("ring2", 0.62, spread=0.02)
    sweep.finish("tensor2", 0.64, spread=0.02)  # overlaps ring's, not the winner's

    assert [row["point"] for row in contest(sweep, 2).choices[0].ties] == [ring]
    assert f"It ties with {ring}." in prose(sweep)


def test_shared_wrong_and_failed_rows_never_win(sweep):
    sweep.finish("ulysses2", 0.1, shared=True)
    sweep.finish("ring2", 0.1, error=0.5)
    sweep.finish("patch2-w1", 0.1, finite=False)
    sweep.fail("cfg2", "oom", "rank 1: out of memory")
    assert contest(sweep, 2).absent == "No point can win (1 shared, 2 wrong, 2 pending, 1 oom)."

    tensor = sweep.finish("tensor2", 0.9)
    assert winners(contest(sweep, 2)) == {"exact": tensor}


@pytest.mark.parametrize("seconds, remarks", [(0.5, []), (1.0, ["ties with"]), (2.0, ["is slower than"])])
def test_a_winner_says_when_it_is_not_worth_having(sweep, seconds, remarks):
    sweep.finish("ring2", seconds)
    sweep.finish("patch2-w1", 0.5, error=0.01)
    exact, lossy = contest(sweep, 2).choices
    assert exact.remarks == [f"It {remark} one rank." for remark in remarks]
    assert ("It ties with the best exact point." in lossy.remarks) == (seconds == 0.5)


def test_without_a_baseline_rows_compete_but_are_not_called_exact(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "parallel=ulysses,ring,patch", "degree=2", "baseline=false")
    sweep.finish("ulysses2", 0.7)
    ring, patch = sweep.finish("ring2", 0.6), sweep.finish("patch2-w1", 0.5)
    assert [(choice.kind, choice.row["point"], choice.remarks) for choice in contest(sweep, 2).choices] == [
        ("unchecked", ring, []),
        ("unchecked", patch, ["How much quality it loses is unknown."]),
    ]


def test_each_task_has_its_own_verdict(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "parallel=ulysses,ring", "degree=2", "workload.height=64,128")
    for height, ulysses, ring in ((64, 1, 2), (128, 8, 4)):
        for slug, seconds in (("single", 10), ("ulysses2", ulysses), ("ring2", ring)):
            sweep.finish(slug, seconds, {"workload.height": height})

    small, large = printed(sweep).split("Verdict for diffusion, pixart_mini, ")[1:]
    assert small.startswith("workload.height=64") and "ulysses2" in small and "ring2" not in small
    assert large.startswith("workload.height=128") and "ring2" in large and "ulysses2" not in large


def test_settings_of_the_environment_compete(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "degree=2", "+env.NCCL_ALGO=Ring,Tree")
    for algorithm, seconds in (("Ring", 0.8), ("Tree", 0.6)):
        sweep.finish("single", 1, {"env.NCCL_ALGO": algorithm})
        last = sweep.finish("ulysses2", seconds, {"env.NCCL_ALGO": algorithm})

    assert winners(contest(sweep, 2)) == {"exact": last}
    assert f"{last} env.NCCL_ALGO=Tree is the fastest of 2. It takes 600.0 ms" in prose(sweep)


def test_attention_backends_compete_and_show_their_main_figure(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "workload=attention", "workload.backend=math,flex")
    sweep.finish("00-single", 0.4, columns={"tflops": 150.0})
    sweep.finish("01-single", 0.1, columns={"tflops": 600.0})
    table, verdicts = prose(sweep).split("Verdict")
    assert "TFLOP/s" in table and " 150 " in table
    assert "01-single workload.backend=flex is the fastest" in verdicts
    assert "It takes 100.0 ms (4.00× the reference's speed, 600 TFLOP/s" in verdicts
    assert "math" not in verdicts


def test_kinds_of_device_do_not_compete(sweep):
    sweep.finish("ulysses2", 0.7)
    sweep.finish("ring2", 0.1, device="Better card")
    [group] = task_groups(sweep.merge())
    titles = [found.title for found in verdict.contests(group) if found.choices]
    assert titles == ["1 rank on Card", "2 ranks on Better card", "2 ranks on Card"]


def test_noise_and_stragglers_are_flagged(sweep):
    noisy = sweep.finish("ulysses2", 0.7, spread=0.2)
    lagging = sweep.finish("ring2", 0.4, lag={1: 1.3})
    sweep.finish("pipefusion2-m2-w1", 0.5, lag={1: 1.3})  # its last stage ends last by design

    table = sweep.merge().results().set_index("point")
    assert list(table.index[table["noisy"].fillna(False)]) == [noisy]
    assert table["straggler_rank"].dropna().to_dict() == {lagging: 1}
    assert "Its rank 1 straggles." in contest(sweep, 2).choices[0].remarks
    assert f"of the latency, for {noisy}." in prose(sweep)
    assert f"rank 1 of {lagging}." in prose(sweep)


@pytest.mark.parametrize(
    "by_rank, expected",
    [
        ([[1, 1, 1], [1, 1, 1], [1.2, 1.2, 1.2]], 2),
        ([[1, 1, 1], [1, 1, 1], [1.3, 1.3, 1.3], [1.25, 1.25, 1.25]], 2),
        ([[1, 1, 1], [5, 5, 1]], None),
        ([[1, 1, 1], [1.05, 1.05, 1.05]], None),
        ([[1, 1], [2, 2]], None),
        ([[1, 2, 3]], None),
    ],
)
def test_a_straggler_trails_in_every_repeat(by_rank, expected):
    assert stats.straggler(by_rank) == expected


def test_the_table_gives_up_detail_to_fit_100_columns(tmp_path):
    prompt = "a very long prompt " * 10
    sweep = MadeUp(tmp_path / "sweep", "parallel=ring", "degree=2", f"workload.prompt=short,'{prompt}'")
    for point in sweep.points:
        sweep.finish(point.id, 0.5)

    table = printed(sweep).partition("\n\n")[0].splitlines()
    assert len(table) == 5 and max(map(len, table)) <= 100
    assert {"prompt", "latency", "speedup", "error"} <= set(table[0].split())
    assert "a very long prompt" in table[-1]


def test_a_wide_table_is_split_and_loses_no_figure_of_quality(tmp_path):
    sweep = MadeUp(tmp_path, "degree=1,2", "cache=none,taylor", "quantize=none,fp8", "workload.steps=8")
    for point in sweep.points:
        picture = np.full((8, 8, 3), 100 + 5 * len(point.lossy))
        sweep.finish(
            point.id, 0.5, error=0.25 * len(point.lossy), picture=picture, columns={"blocks_run": 0.4}
        )

    text = printed(sweep)
    assert max(len(line) for line in text.splitlines() if str(tmp_path) not in line) <= 100
    times, quality = (table.splitlines() for table in text.split("\n\n")[:2])
    assert "500.0 ms" in times[-1] and "ref. speedup" in times[0] and "cache+quantize" in quality[-1]
    assert quality[-1].split()[-5:] == ["5.0e-01", "28.1", "dB", "0.995", "40%"]
    assert "cache=taylor" in text and "cache.order" not in text  # which follows from the cache


def test_a_failure_names_its_log(sweep):
    point = sweep.fail("ring2", "failed", "rank 1: RuntimeError: boom", log="Traceback")
    assert f"{point}: rank 1: RuntimeError: boom\n  log: {sweep.folder.log(point, 1)}\n" in printed(sweep)


def test_a_script_is_one_task_though_its_arguments_spell_the_layout(tmp_path):
    overrides = f"workload.path='{__file__}'", "workload.args=['${parallel.ring}']", "parallel=data,ring"
    sweep = MadeUp(tmp_path / "sweep", "workload=script", *overrides, "degree=2")
    for slug, seconds in (("single", 1), ("data2", 0.7), ("ring2", 0.6)):
        last = sweep.finish(slug, seconds, columns={"rate": 1234, "version": "text"})

    assert winners(contest(sweep, 2)) == {"unchecked": last}
    heading, first, *_ = printed(sweep).splitlines()
    assert "rate" in heading and "1,234" in first and "version" not in heading


def test_each_workload_has_its_own_table(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "workload=attention,audio_train,probe", "seed=0,1")
    for point in sweep.points:
        sweep.finish(point.id, 1, columns={"tflops": 5.0, "samples_per_s": 2.0})

    text = printed(sweep)
    headings = [line.split() for line in text.splitlines() if line.startswith("point")]
    assert [{"TFLOP/s", "samples/s", "tflops"}.intersection(line) for line in headings] == [
        {"TFLOP/s"},
        {"samples/s"},
        {"tflops"},
    ]
    assert text.count("Verdict") == text.count("there is no layout to choose") == 2


def test_with_a_baseline_that_does_not_fit_rows_are_checked_against_the_smallest_exact_layout(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "parallel=ulysses,ring,patch", "degree=4,2")
    sweep.fail("single", "oom", "rank 0: out of memory")
    merge = sweep.merge()
    merge.refresh(first := sweep.finish("ulysses4", 1))
    assert not merge.rows[first]["checked"] and "None is checked" in prose(sweep)

    for slug, error in (("patch2-w1", 0.5), ("ring4", 0.5), ("ring2", 0), ("ulysses2", 0)):
        merge.refresh(sweep.finish(slug, 1, error=error))
        assert merge.rows == sweep.merge().rows
    found = {
        point.partition("-")[2]: (row["status"], row["checked_against"].partition("-")[2])
        for point, row in merge.rows.items()
        if row.get("checked")
    }
    assert found == {
        "ulysses2": ("ok", "ring2"),
        **dict.fromkeys(["ring2", "ulysses4", "patch2-w1"], ("ok", "ulysses2")),
        "ring4": ("wrong", "ulysses2"),
    }
    text = prose(sweep)
    assert text.count("is oom") == 1
    assert "00-single is oom, so its rows have no speedup. They are checked against 02-ulysses2" in text


def test_sockets_are_remarked_on_unless_ranks_share_a_gpu(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "degree=2,4,8")
    sweep.finish("single", 1)
    sweep.finish("ulysses2", 0.6, transports=["P2P", "NET/IB"])
    slow = sweep.finish("ulysses4", 0.5, transports=["P2P", "NET/Socket"], bus_id="0000:19:00.0")
    sweep.finish("ulysses8", 2, transports=["NET/Socket"], shared=True)
    row = sweep.merge().rows[slow]
    assert (row["transport"], row["bus_ids"].split()) == ("NET/Socket+P2P", ["0000:19:00.0"] * 4)
    assert f"or NVLink, for {slow}." in prose(sweep)
    assert [contest(sweep, n).choices[0].remarks for n in (2, 4)] == [[], ["NCCL went over sockets."]]


def test_no_sync_is_a_bound_and_never_wins(tmp_path):
    sweep = MadeUp(tmp_path, "parallel=patch", "degree=2", "parallel.sync_mode=no_sync,corrected_async_gn")
    for slug, seconds in {"single": 1, "01-patch2-nosync-w1": 0.1, "02-patch2-w1": 0.6}.items():
        sweep.finish(slug, seconds)
    [group] = task_groups(sweep.merge())
    contest = verdict.contests(group)[-1]
    assert [choice.row["point"] for choice in contest.choices] == ["02-patch2-w1"]
    assert contest.absent == "1 other point cannot win (1 no_sync bound)."


def test_a_title_shows_only_what_is_the_same_in_its_rows(tmp_path):
    script = ("workload=script", f"workload.path={__file__}", "degree=2", "+workload.vars.size=1,2")
    sweep = MadeUp(tmp_path, *script, "workload.args=['${n_gpus}','${workload.vars.size}']")
    titles = [group.title for group in task_groups(sweep.merge())]
    assert titles == ["script, workload.vars.size=1", "script, workload.vars.size=2"]
