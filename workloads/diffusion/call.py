"""This module translates a diffusion point into a call of diffusers' pipeline. It imports no torch."""

from workloads.diffusion import catalog
from workloads.diffusion.geometry import vae_scale
from workloads.diffusion.keys import DiffusionConfig, without_cfg
from workloads.spec import BadInput, Config


def arguments(config: DiffusionConfig, tokenizer: Config) -> Config:
    """Return the pipeline's arguments, except the generator. `tokenizer` is its first tokenizer's config."""
    workload, pipeline = config.workload, config.model.pipelines[0]
    facts = catalog.facts_of(config.model)
    call: Config = {"num_inference_steps": workload.steps, facts.guidance_argument: workload.guidance}
    if workload.guidance_2 is not None:
        call["guidance_scale_2"] = workload.guidance_2
    if workload.class_label is not None:
        side = config.model.transformer["sample_size"] * vae_scale(config.model)
        if (workload.height, workload.width) != (side, side):
            raise BadInput(f"{pipeline} takes no size, and draws only {side} × {side}")
        return {"class_labels": [workload.class_label] * workload.batch_size, **call}

    text = {"prompt": workload.prompt}
    if not facts.takes_negative_prompt:
        if workload.negative_prompt:
            raise BadInput(f"{pipeline} takes no negative prompt")
    elif not without_cfg(config):
        text["negative_prompt"] = workload.negative_prompt or ""
    video = workload.frames is not None
    size = {"height": workload.height, "width": workload.width}
    if video:
        size["num_frames"] = workload.frames
    call["max_sequence_length"] = workload.text_tokens
    if facts.first_tokenizer_tokens:  # `text_tokens` counts these too
        first = tokenizer.get("model_max_length", facts.first_tokenizer_tokens)
        call["max_sequence_length"] = max(workload.text_tokens - first, 1)
    call |= facts.fixed_call
    if workload.batch_size > 1:
        call[f"num_{'videos' if video else 'images'}_per_prompt"] = workload.batch_size
    return text | size | call
