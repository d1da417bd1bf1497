"""`launcher=forecast` as a user runs it, and where its links come from."""

import json
import os
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import results
from launcher.backends import measured_links
from launcher.cli import main
from launcher.monitor.locking import Cancelled
from results.columns import Scope, of_scope
from results.store.folder import SweepFolder
from results.store.records import RankRecord
from tests.support import launcher, plan, run_grids
from workloads.forecast.cases import Case
from workloads.forecast.links import Cluster
from workloads.registry import config_of

SMALL = {"device": "cpu", "repeats": 2, "workload.height": 128, "model.transformer.num_layers": 4}
ULYSSES = {"parallel": "ulysses", "degree": 8}


def probe_folder(path, *points, shared=False, env=()):
    """Made-up timings: a point is (ranks, nodes, seconds for any transfer)."""
    planned = plan("workload=probe", f"n_gpus={','.join(str(ranks) for ranks, _, _ in points)}", *env)
    folder, by_size = SweepFolder.create(path, planned), {ranks: rest for ranks, *rest in points}
    for point in planned.points:
        nodes, seconds = by_size[point.n_gpus]
        timed = {"section": "links", "status": "pass", "latency_s": seconds / 2, "blocking_s": seconds}
        rows = [
            timed | {"check": kind, "bytes_per_s": 2e9 / seconds} for kind in ("all_to_all", "send_receive")
        ]
        for rank in range(point.n_gpus):
            record = RankRecord(
                rank, f"node{rank * nodes // point.n_gpus}", 0, "ok", device="Card", shared=shared
            )
            record.latencies_s, record.tables = [1.0], {"probe": rows}
            folder.write_record(point.id, record)
    return path


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, long_run):
    folder = tmp_path_factory.mktemp("forecast")
    probe = probe_folder(folder / "my probe", (4, 1, 1.0), (8, 2, 3.0))
    grids = [
        ULYSSES | {"launcher.link": ["nvlink", "ethernet"]},
        {"parallel": "ulysses", "degree": [4, 8], "launcher.link": str(probe)},
        ULYSSES | {"launcher.link": "pcie", "launcher.card_gib": 2.1, "launcher.headroom_gib": 2},
        {"n_gpus": 64, "degree": 8, "launcher.link": "nvlink"},
        {"parallel": "pipefusion", "degree": 4, "launcher.link": "nvlink"},
        {"parallel": "ring", "degree": 2, "launcher.link": "h100", "cache": "taylor"},
        {"workload.target": "tests.workloads.fakes.TooLarge", "launcher.link": "nvlink", "degree": 2},
    ]
    if long_run and len(os.sched_getaffinity(0)) > 1:
        grids.append({"parallel": "cfg", "degree": 2})  # with no link given, a probe runs first
    return run_grids(folder, grids, SMALL | {"launcher": "forecast", "baseline": False})


def test_a_forecast_fills_its_own_columns_and_no_measured_one(sweep):
    assert sweep.process.returncode == 0, sweep.process.stdout + sweep.process.stderr
    rows = sweep.rows(status="ok")
    said = {"status", "exact", "device", "weights", "reason", "quality_note", "strangers"}
    said |= {"reference", "lossy_methods", "warnings"}
    said |= {"sweep", "started_at", "commit", "torch_version", "slurm_job_id"}
    measured = [column.name for column in of_scope(Scope.ALL) if column.name not in said]
    assert len(rows) == len(sweep.table) - 1 and rows[measured].isna().all(axis=None)
    assert (rows[["forecast_compute_s", "forecast_comm_s", "forecast_sent_bytes"]] > 0).all(axis=None)
    pcie = sweep.row(forecast_link="pcie")  # Ulysses overlaps nothing, and docs/forecast.md gives 24 GB/s
    assert pcie["forecast_latency_s"] - pcie["forecast_compute_s"] > pcie["forecast_sent_bytes"] / 24e9
    assert "This is a forecast: these layouts were not measured" in sweep.process.stdout


def test_a_range_holds_its_forecast_and_each_layout_has_its_kind_of_traffic(sweep):
    rows = sweep.rows(status="ok")
    low, likely, high = (rows[f"forecast_latency{end}_s"] for end in ("_low", "", "_high"))
    assert (low < likely).all() and (likely < high).all()
    traffic = [
        sweep.row(**where)["forecast_traffic"]
        for where in ({"forecast_link": "pcie"}, {"ring": 2}, {"pipefusion": 4})
    ]
    assert traffic == ["blocking", "overlapped", "pipeline"]
    assert sweep.row(ring=2)["forecast_blocks_run"] == 0.5  # a warm-up of 3, and then steps 6 and 9 of 10


def test_a_slower_link_costs_more_for_the_same_bytes(sweep):
    fast, slow = (sweep.row(ulysses=8, ring=1, forecast_link=link) for link in ("nvlink", "ethernet"))
    assert fast["forecast_sent_bytes"] == slow["forecast_sent_bytes"]
    assert fast["forecast_compute_s"] == slow["forecast_compute_s"]  # one rehearsal serves both
    assert fast["forecast_comm_s"] < slow["forecast_comm_s"]


@pytest.mark.parametrize(("ranks", "seconds"), [(4, 1), (8, 3)])
def test_a_probe_prices_transfers_within_its_nodes_and_between_them(sweep, ranks, seconds):
    row = sweep.row(ulysses=ranks, forecast_link=str(sweep.path.parent / "my probe"))
    all_to_alls, gathers = 10 * 4 * 2, 10
    assert all_to_alls * seconds < row["forecast_comm_s"] < (all_to_alls + gathers * ranks) * seconds


def test_64_ranks_are_one_role_on_several_nodes(sweep):
    row = sweep.row(n_gpus=64)
    assert list(row[["forecast_roles", "forecast_nodes", "forecast_link"]]) == [1, 8, "nvlink + infiniband"]


def test_only_a_pipeline_has_a_bubble(sweep):
    row = sweep.row(pipefusion=4)
    assert row["forecast_roles"] == 4 and 0 < row["forecast_bubble_s"] < row["forecast_compute_s"]
    assert (sweep.rows(pipefusion=1, status="ok")["forecast_bubble_s"] == 0).all()


def test_a_layout_fits_with_its_headroom_or_not_at_all(sweep):
    assert sweep.row(n_gpus=64)["forecast_fits"]
    tight = sweep.row(forecast_link="pcie")
    assert tight["forecast_peak_memory_bytes"] < tight["forecast_card_bytes"] and not tight["forecast_fits"]
    assert (
        sweep.row(status="oom")["forecast_fits"] is not None and not sweep.row(status="oom")["forecast_fits"]
    )


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.long
def test_with_no_link_the_machines_own_is_measured_and_kept(sweep):
    assert sweep.row(cfg=2)["forecast_link"] == "this machine"
    assert list(results.load(sweep.path / "probe")["n_gpus"])[:1] == [2]
    if len(os.sched_getaffinity(0)) == 2:
        reason = sweep.row(cfg=2)["reason"]
        assert "cores" in reason and reason in " ".join(sweep.process.stdout.split())


@pytest.mark.long
def test_a_moved_forecast_resumes_without_its_probe(sweep, tmp_path, request):
    moved, probe = shutil.copytree(sweep.path, tmp_path / "moved"), sweep.path.parent / "my probe"
    before = sweep.row(ulysses=4)
    shutil.rmtree(moved / "points" / before["point"])
    gone = probe.rename(tmp_path / "gone")
    request.addfinalizer(lambda: gone.rename(probe))  # other tests read it
    assert launcher("resume", moved).returncode == 0
    after = results.load(moved).set_index("point").loc[before["point"]]
    assert after["forecast_comm_s"] == pytest.approx(before["forecast_comm_s"], rel=0.01)


def refusal(capsys, tmp_path, *overrides):
    assert main(["launcher=forecast", "degree=2", *overrides, f"out={tmp_path / 'out'}"]) == 2
    assert not (tmp_path / "out").exists()
    return capsys.readouterr().err


@pytest.mark.parametrize("dry_run", ["false", "true"])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("launcher.link=nvlnk", "launcher.link=nvlnk is neither a sweep folder nor one of: a100, b200"),
        ("launcher.network=wifi", "launcher.network=wifi is neither"),
        ("launcher.card_gib=0", "launcher.card_gib=0.0 is out of range"),
        ("launcher.gpus_per_node=0", "launcher.gpus_per_node=0 is out of range"),
        ("profile=true", "profile=true needs real ranks"),
        ("workload=attention", "takes the diffusion workload only, not attention"),
        ("site=example", "takes no site="),
        ("threads=1000", "only one device, so it has no link to measure"),
    ],
)
def test_bad_input(capsys, tmp_path, override, message, dry_run):
    assert message in refusal(capsys, tmp_path, override, "device=cpu", f"dry_run={dry_run}")


@pytest.mark.parametrize(
    ("key", "points", "options", "message"),
    [
        ("link", [(2, 1, 1.0)], {"shared": True}, "no ok point of two or more ranks with a device each"),
        ("link", [(2, 1, 1.0)], {"env": ["+env.NCCL_P2P_DISABLE=0,1"]}, "differ in env or device"),
        ("link", [(8, 2, 1.0)], {}, "no link within a node; add a point with n_gpus=4"),
        ("network", [(2, 1, 1.0)], {}, "probed one node only"),
    ],
)
def test_a_probe_that_cannot_price_a_link(capsys, tmp_path, key, points, options, message):
    probe = probe_folder(tmp_path / "probe", *points, **options)
    assert message in refusal(capsys, tmp_path, "launcher.link=nvlink", f"launcher.{key}={probe}")


def test_a_relative_link_starts_where_the_sweep_was_planned(tmp_path, monkeypatch):
    probe_folder(tmp_path / "links", (2, 1, 1.0))
    monkeypatch.chdir(tmp_path)
    assert main(["launcher=forecast", "degree=2", "launcher.link=links", "dry_run=true", "out=f"]) == 0
    monkeypatch.chdir("links")
    monkeypatch.setattr("launcher.backends.local.run", lambda *_: None)
    main(["resume", "../f"])
    assert '"name": "links"' in (tmp_path / "f/links.json").read_text()


def test_a_machine_with_one_gpu_takes_that_gpus_profile(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(measured_links, "gpu_names", lambda _: ["NVIDIA H200"])
    monkeypatch.setattr("launcher.backends.local.run", lambda *_: None)
    main(["launcher=forecast", "degree=2", f"out={tmp_path / 'f'}"])
    assert "Taking launcher.link=h200" in capsys.readouterr().out
    assert '"name": "h200"' in (tmp_path / "f/links.json").read_text()


def test_cancel_reaches_the_measuring_of_links(tmp_path):
    folder = SweepFolder.create(tmp_path / "f", plan("launcher=forecast", "degree=2", "device=cpu"))
    folder.cancel_request.touch()
    with pytest.raises(Cancelled):
        measured_links.measure(folder, config_of(folder.plan.points[-1]))


def test_a_probe_gives_each_group_its_curve_its_range_and_the_crowding(tmp_path):
    folder = SweepFolder(probe_folder(tmp_path / "probe", (2, 1, 1.0), (4, 1, 2.0)))
    point = folder.plan.points[-1].id
    record = folder.record(point, 0)
    timed = {"section": "links", "status": "pass", "latency_s": 1.0, "bytes_per_s": 1e9, "group_ranks": 2}
    timed |= {"blocking_s": 5.0, "blocking_low_s": 4.9, "blocking_high_s": 10.0}
    crowding = {"section": "crowding", "check": "computing", "status": "pass"}
    crowding |= {f"together{end}_s": s for end, s in (("_low", 3.0), ("", 3.0), ("_high", 4.0))}
    crowding |= {f"alone{end}_s": 2.0 for end in ("_low", "", "_high")}
    record.tables["probe"] += [
        timed | {"check": "all_to_all"},
        timed | {"check": "shift", "overlapped_s": 0.5},
        crowding,
    ]
    folder.write_record(point, record)

    link = measured_links.read("launcher.link", str(folder.path), "").within
    assert link.among(2).cost("all_to_all", 2, 1e9).seconds == 1
    assert [link.among(4).cost("all_to_all", 2, 1e9, case).seconds for case in Case] == [4, 5, 10]
    assert link.among(4).cost("shift", 2, 1e9) == (1.5, 0.5)
    assert Cluster(link, link, 8).crowding == (1.5, 1.5, 2)
    assert link.yardstick_s == {}  # a GPU's is other work than a CPU's
    for one in folder.plan.points:
        folder.write_record(one.id, replace(folder.record(one.id, 0), device="cpu (any)"))
    assert measured_links.read("launcher.link", str(folder.path), "").within.yardstick_s == {4: (3, 3, 4)}


def test_a_sweep_that_is_no_probe(capsys, tmp_path, sweep):
    assert "it is not a probe sweep" in refusal(capsys, tmp_path, f"launcher.link={sweep.path}")


def test_damaged_links_are_named(capsys, tmp_path, sweep):
    moved = shutil.copytree(sweep.path, tmp_path / "moved")
    shutil.rmtree(moved / "points" / sweep.row(n_gpus=64)["point"])
    (moved / "links.json").write_text(json.dumps({"format": 1})[:-1])
    assert main(["resume", str(moved)]) == 2 and "links.json is damaged" in capsys.readouterr().err


@given(st.lists(st.floats(0, 1e3), min_size=1))
def test_noisy_timings_are_made_to_rise_and_keep_their_sum(timings):
    smooth = measured_links.rising(timings)
    assert smooth == sorted(smooth) and sum(smooth) == pytest.approx(sum(timings))
    assert measured_links.rising(sorted(timings)) == sorted(timings)
