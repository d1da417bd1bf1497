import gc
import os
import re
import signal
from functools import cache

import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import settings

from launcher.config.compose import Composer
from launcher.planning import user_code
from tests.support import ROOT

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)  # beside busy ranks, OpenMP's threads spin while they wait for one another
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # or under nohup, no test could hang up on a launcher

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

SHARED_BY_FOLDER = ("models", "slurm", "deploy", "pipeline", "export")  # their fixtures serve several files


@cache
def why_no_gpt2():
    try:
        hf_hub_download("openai-community/gpt2", "model.safetensors")
    except Exception as error:
        return f"GPT-2 is not in the cache, and cannot be downloaded ({type(error).__name__})"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("download") and (reason := why_no_gpt2()):
        (pytest.fail if os.environ.get("REQUIRE_DOWNLOADS") else pytest.skip)(reason)
    if mark := item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            (pytest.fail if item.config.option.markexpr == "gpu" else pytest.skip)("torch sees no GPU")
        if (wanted := mark.kwargs.get("capability")) not in (None, torch.cuda.get_device_capability()[0]):
            pytest.skip(f"needs a GPU of compute capability {wanted}")


def selects_long(config):
    return bool(re.search(r"(?<!not )\blong\b", config.option.markexpr))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leave out the long tests unless `-m` names them, and keep tests that share a sweep on one worker."""
    if not selects_long(config):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    for item in items:
        if item.get_closest_marker("long") or item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.timeout(3600))
        folder = item.path.parent.name
        item.add_marker(pytest.mark.xdist_group(folder if folder in SHARED_BY_FOLDER else item.path.stem))


@pytest.fixture(scope="session")
def long_run(request):
    """Return whether the long tests are selected. A shared sweep runs their points only if they are."""
    return selects_long(request.config)


@pytest.fixture(scope="session", autouse=True)
def shared_compositions():
    """Compose each choice of the repository's config groups once. That is half the time of a small plan."""
    compose, composed = Composer._compose_groups, {}

    def holds_groups(directory):
        return any(path.name != "experiment" for path in directory.iterdir())

    def compose_once(composer, choices):
        directories = tuple(filter(holds_groups, composer.directories))
        is_shipped = all(directory.is_relative_to(ROOT) for directory in directories)
        if not is_shipped or "experiment=" in str(choices):  # a test may edit its files
            return compose(composer, choices)
        key = directories, composer.config_name, choices, repr(composer.file_limits)
        if key not in composed:
            composed[key] = compose(composer, choices)
        return composed[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Composer, "_compose_groups", compose_once)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_import_checks():
    """Try each class of the tests' own package once. Every Slurm sweep would start torch again to try it."""
    try_in_child, try_once = user_code._try_in_child, cache(user_code._try_in_child)

    def check(path, *others):
        return (try_once if path.startswith("tests.") else try_in_child)(path, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(user_code, "_try_in_child", check)
        yield


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and diffusers


@pytest.fixture
def quick_traces(monkeypatch):
    """Make traces quick, with no runs for the memory, no calibration and no garbage collection."""
    from workloads.runtime.timer import Timing

    monkeypatch.setattr("workloads.forecast.tracing.measure", lambda *_: Timing(0, [], 0, 0))
    monkeypatch.setattr("workloads.forecast.recorder._warm_seconds", lambda _: 1.0)
    monkeypatch.setattr("workloads.memory.release", lambda: None)
    monkeypatch.setattr("workloads.base.release", lambda: None)
