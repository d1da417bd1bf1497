"""The real sizes, on the meta device: it has shapes and dtypes, and like a GPU is not the CPU."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from parallel.pipefusion import stages_by_size
from tests.workloads.diffusion.models.local import config_of, rank_of
from workloads.diffusion.engine import blocks
from workloads.diffusion.geometry import token_grid
from workloads.diffusion.loading import weights
from workloads.diffusion.workload import Diffusion
from workloads.spec import locate


@pytest.fixture(autouse=True)
def weightless(monkeypatch):
    monkeypatch.setattr(
        weights, "random_weight", lambda name, shape, device: torch.empty(shape, device=device)
    )


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("model", "transformer", "vae", "tokens", "text", "steps"),
    [
        ("pixart", 611_349_152, 83_653_863, 4096, 120, 20),
        ("dit", 749_826_464, 83_653_863, 256, None, 50),
        ("flux", 11_901_408_320, 83_819_683, 4096, 512, 28),
        ("flux_schnell", 11_891_178_560, 83_819_683, 4096, 256, 4),
        ("sd3", 2_028_328_000, 83_819_683, 4096, 333, 28),
        ("wan", 1_418_996_800, 126_892_531, 32_760, 512, 50),
        ("wan22", 14_288_491_584, 126_892_531, 75_600, 512, 40),
        ("wan22_5b", 4_999_787_712, 704_688_668, 27_280, 512, 50),
        ("qwen_image", 20_430_401_088, 126_892_531, 4096, 512, 50),
        ("flux2", 32_223_281_152, 84_046_115, 4096, 512, 50),
        ("flux2_klein", 3_875_544_576, 84_046_115, 4096, 512, 4),
        ("z_image", 6_154_908_736, 83_819_683, 4096, 512, 50),
        ("hunyuan_video", 12_821_012_544, 246_478_803, 118_800, 256, 50),
    ],
)
def test_a_model_has_its_published_size(model, transformer, vae, tokens, text, steps):
    config = config_of(f"model={model}")
    with torch.device("meta"):
        assert [count(weights.build(config["model"][part])) for part in ("transformer", "vae")] == [
            transformer,
            vae,
        ]
    rows, columns = token_grid(config)
    assert (rows * columns, config["workload"]["text_tokens"], config["workload"]["steps"]) == (
        tokens,
        text,
        steps,
    )


def flux_shares(axis, *overrides):
    config = config_of("model=flux", *overrides)
    ranks = [rank_of(config, "meta", **{axis: (rank, 2)}) for rank in range(2)]
    adapter = locate(config["model"]["adapter"])
    return [count(blocks.load(adapter, config, rank)[0]) / 11_901_408_320 for rank in ranks]


def test_two_ranks_hold_half_of_flux_each():
    assert flux_shares("tensor") == pytest.approx([0.5, 0.5], abs=0.005)
    assert flux_shares("pipefusion", "model.balance_stages=weights") == pytest.approx([0.5, 0.5], abs=0.02)


def test_equal_numbers_of_blocks_leave_fluxs_first_stage_the_heavier():
    assert flux_shares("pipefusion") == pytest.approx([0.67, 0.34], abs=0.005)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=20), st.data())
def test_stages_by_size_deal_out_every_block_once(sizes, data):
    stages = stages_by_size(sizes, count := data.draw(st.integers(1, len(sizes))))
    assert [block for stage in stages for block in stage] == list(range(len(sizes)))
    assert len(stages) == count
    assert all(stages)


class HostTensors(TorchDispatchMode):
    """Lists the operators that bring a CPU tensor to the device, which a CUDA graph cannot capture."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **(kwargs or {}))
        inputs, outputs = (
            [x for x in tree_leaves(tree) if torch.is_tensor(x)] for tree in ((args, kwargs), out)
        )
        as_number = torch.Tag.pointwise in operator.tags  # a kernel takes a scalar by value
        from_host = any(x.is_cpu and not (as_number and x.ndim == 0) for x in inputs)
        if from_host and any(x.is_meta for x in outputs):
            self.operators.add(str(operator))
        return out


@pytest.mark.parametrize(
    "model",
    [
        "pixart",
        "dit",
        "flux",
        "flux_schnell",
        "sd3",
        "wan",
        "qwen_image",
        "flux2",
        "z_image",
        "hunyuan_video",
    ],
)
def test_a_generation_stays_on_the_device(model, monkeypatch):
    """Reading a value on the meta device raises, so nothing waits for the device either."""
    monkeypatch.setattr(torch.amp, "autocast", lambda *_, **__: nullcontext())  # it knows no meta device
    layers = f"model.transformer.{'n_layers' if model == 'z_image' else 'num_layers'}=2"
    few = [layers, "workload.steps=2", "workload.height=256"]
    few += {
        **{name: ["model.transformer.num_single_layers=1"] for name in ("flux", "flux2", "hunyuan")},
        "sd3": ["model.transformer.pos_embed_max_size=16"],
    }.get(model.split("_")[0], [])
    config = config_of(f"model={model}", *few)
    workload = Diffusion(config, rank_of(config, "meta"))
    with HostTensors() as seen:
        workload.run()

    assert workload.result["first_step"].dtype == torch.bfloat16
    # UniPC copies its coefficients to the device, and is never captured.
    assert workload.denoiser.sampler.capturable == (model != "wan")
    assert seen.operators == ({"aten._to_copy.default"} if model == "wan" else set())
