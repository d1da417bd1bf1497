"""Text encoders that need a package, or more memory than the card has."""

import copy
import shutil
from importlib.util import find_spec

import pytest
import torch

from launcher import cli
from tests.support import rel_error
from tests.workloads.diffusion.models.local import config_of, output_of, prepared, rank_of
from tests.workloads.diffusion.models.pipelines import PROMPT, edit_json
from tests.workloads.diffusion.models.reference import generate
from workloads import memory
from workloads.diffusion import text
from workloads.diffusion.loading import text_encoders
from workloads.diffusion.models.flux import Flux
from workloads.diffusion.spec import DiffusionSpec


@pytest.mark.skipif(bool(find_spec("torchvision")), reason="torchvision is installed")
@pytest.mark.parametrize(
    ("workload", "processor"),
    [("diffusion", "PixtralProcessor"), ("pipeline", "PixtralProcessor"), ("pipeline", "Qwen2VLProcessor")],
)
def test_the_plan_names_a_package_that_a_processor_needs(workload, processor, copy_of, capsys):
    edit_json((folder := copy_of("flux2")) / "model_index.json", tokenizer=["transformers", processor])
    assert (
        cli.main([f"workload={workload}", "model=flux2", f"model.checkpoint={folder}", "dry_run=true"]) == 2
    )
    assert f"{processor} as its tokenizer, which needs torchvision" in capsys.readouterr().err


def test_encoders_that_run_out_of_memory_run_on_the_cpu(saved, monkeypatch):
    def load(model, device, dtype, real=text_encoders.load):
        if device.type != "cpu":
            raise torch.OutOfMemoryError
        return real(model, device, dtype)

    monkeypatch.setattr(text_encoders, "load", load)
    config = prepared(saved, "flux")
    words = text.encode_prompt(Flux, config, rank_of(config, "meta"), "weights")["words"]
    assert (
        rel_error(words, saved.pipelines["flux"].encode_prompt(PROMPT, max_sequence_length=7)[0].detach())
        < 1e-5
    )


def test_a_job_asks_for_the_host_memory_that_a_large_encoder_then_needs(saved):
    dev, klein = (
        config_of("model=flux2", f"model.checkpoint={saved.root / name}", "device=cuda")
        for name in ("flux2", "klein")
    )
    assert DiffusionSpec.host_memory(dev) > 48e9 > 2 * DiffusionSpec.host_memory(klein)


@pytest.mark.gpu
def test_an_encoder_that_is_too_large_for_a_real_card_runs_on_the_cpu(saved, copy_of, capsys):
    pipeline, folder = copy.deepcopy(saved.pipelines["flux"]), copy_of("flux")
    pipeline.text_encoder_2.resize_token_embeddings(2**22, mean_resizing=False)  # 512 MiB
    shutil.rmtree(folder / "text_encoder_2")
    pipeline.text_encoder_2.save_pretrained(folder / "text_encoder_2")
    config = prepared(saved, "flux", f"model.checkpoint={folder}", "device=cuda")

    memory.collect()
    room = torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        output = output_of(config, rank_of(config, "cuda"))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert output.is_cuda and "encoded on the CPU" in capsys.readouterr().out
    assert rel_error(output.cpu(), generate("flux", pipeline)[0]) < 1e-3
