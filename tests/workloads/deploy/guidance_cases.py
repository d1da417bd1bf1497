"""`cfg=2` for pipelines that make one pass for each guidance branch. Each use is as in `adapter_cases`."""

import warnings
from functools import partial
from unittest import mock

import diffusers
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import shardsweep
from parallel.comm import Group
from parallel.layout import Layout
from parallel.mesh import Mesh
from tests.workloads.deploy.adapter_cases import (
    attached_lora,
    compare,
    first_block_cache,
    load_lora,
    once,
    second_pipeline,
    sharded,
    tuned,
    users_adapter,
)
from tests.workloads.deploy.built import fresh, generate, seeded
from tests.workloads.deploy.offload_cases import offloaded
from tests.workloads.deploy.parity import on_first_rank
from tests.workloads.diffusion.models.pipelines import WIDTH
from workloads.deploy.calls import Forward
from workloads.deploy.checksums import Checksums
from workloads.deploy.parallelize import apply
from workloads.diffusion.engine import step

TRUE_CFG = {"true_cfg_scale": 3.0, "prompt": "a red fox in the snow", "negative_prompt": "fox"}
ONE_QWEN_PROMPT = {
    "prompt_embeds": seeded(1, 40, 16),
    "prompt_embeds_mask": torch.arange(40)[None] < 35,
    "negative_prompt_embeds": seeded(1, 3, 16),
    "negative_prompt_embeds_mask": torch.ones(1, 3, dtype=torch.bool),
}


def guided(pipe, *size, **changes):
    """One sample, so that no batch can be halved."""
    kind = type(pipe).__name__
    call = TRUE_CFG if kind.startswith(("FluxP", "FluxK", "Hunyuan")) else {}
    return generate(pipe, *size, **(ONE_QWEN_PROMPT if kind.startswith("Qwen") else call) | changes)


def in_turn(pipe, split):
    return [guided(split(pipe), num_inference_steps=3)]


def calls_that_differ(pipe, split):
    split(pipe)
    outputs = [generate(pipe), generate(pipe, guidance_scale=1.0)]
    for count in (2, 3):
        prompts = {"prompt": ["a fox", "red " * 20, "a"][:count], "negative_prompt": ["", "a", "fox"][:count]}
        outputs.append(generate(pipe, 2, 7, **prompts))
    with torch.inference_mode():
        return [*outputs, generate(pipe, negative_prompt="snow")]


def two_prompts(pipe, split):
    return [guided(split(pipe), prompt=["a red fox in the snow", "a"], negative_prompt=["", "a fox"])]


def switch_guidance(pipe, index, _timestep, tensors):
    """Of six steps, the second and third have no guidance."""
    pipe._guidance_scale = 1.0 if index in (0, 1) else 5.0
    return {"negative_prompt_embeds": tensors["negative_prompt_embeds"].mul_(-1)}


SOME_STEPS = {
    "num_inference_steps": 6,
    "callback_on_step_end": switch_guidance,
    "callback_on_step_end_tensor_inputs": ["negative_prompt_embeds"],
}


def guidance_in_some_steps(pipe, split):
    return [generate(split(pipe), guidance_scale_2=2.0, **SOME_STEPS)]


def guidance_in_some_steps_of_a_picture(pipe, split):
    return [generate(split(pipe), **SOME_STEPS), generate(pipe, 2, 7)]


def after_each_pass(pipe, act):
    """Call `act(is_first_of_its_step, arguments, prediction)` as a subclass of the pipeline could."""
    passes = []

    def hook(_net, _args, given, output):
        passes.append(None)
        return (act(len(passes) % 2 == 1, given, output[0]),)

    pipe.transformer.register_forward_hook(hook, with_kwargs=True)
    return pipe


def reading_the_first_branch(pipe, split):
    """The second branch's text depends on the first prediction, which a view and a copy must keep apart."""

    def act(is_first, given, prediction):
        if is_first:
            copy, view = prediction.clone(), prediction[:, :1]
            view *= 2
            words.append(torch.tensor(copy).mean())
            return prediction + copy
        return prediction

    def change_text(_net, args, given):
        return args, given | {"encoder_hidden_states": given["encoder_hidden_states"] + sum(words)}

    words = []
    pipe.transformer.register_forward_pre_hook(change_text, with_kwargs=True)
    return [generate(after_each_pass(split(pipe), act))]


def changes_between_the_passes(pipe, split):
    """The first pass's inputs are overwritten without a trace, and the second has another LoRA scale."""

    def act(is_first, given, prediction):
        given["hidden_states"].data.mul_(0.9)
        pipe.set_adapters("style", 0.2 if is_first else 1.0)
        return prediction

    return [generate(after_each_pass(split(load_lora(pipe)), act))]


def reading_on_some_ranks(pipe, split):
    """As a log on one rank does. Each rank takes a turn, and then the whole second half."""

    def act(_is_first, _given, prediction):
        if dist.get_rank() in readers.pop():
            prediction.mean()
        return prediction

    readers = [[], [2, 3], [], [3], [], [2], [], [1], [], [0]]
    return [generate(after_each_pass(split(pipe), act), num_inference_steps=5)]


def users_barriers(pipe, split):
    def act(is_first, _given, prediction):
        if isinstance(pipe.transformer.forward, Forward):
            dist.barrier()
            if reads:
                prediction.mean()
            dist.barrier()
        return prediction

    after_each_pass(split(pipe), act)
    outputs = []
    for reads in (False, True):  # noqa: B007
        outputs.append(generate(pipe))
    return outputs


def kontext(pipe):
    """Like Qwen-Image-Edit, it slices the first prediction before it asks for the second."""
    pipe = diffusers.FluxKontextPipeline(**pipe.components)
    pipe.set_progress_bar_config(disable=True)
    return pipe


EDIT = {"image": seeded(1, 3, 8, 8).sigmoid(), "max_area": 240, "_auto_resize": False}


def editing(pipe, split):
    return [guided(split(kontext(pipe)), **EDIT)]


def after_failures(pipe, split):
    """Each rank fails once in each place, and so do all together. The ranks must still be in step."""
    split(pipe)
    if isinstance(pipe.transformer.forward, Forward):
        for ranks in ([0], [1], [2], [3], [0, 1, 2, 3]):
            for nth in (1, 2):
                _fail_after_a_pass(pipe, ranks, nth)
        for ranks in ([0, 1], [2, 3], [0, 1, 2, 3]):
            _fail_within_a_pass(pipe, ranks)
    return [generate(pipe)]


def _fail_after_a_pass(pipe, ranks, nth):
    def hook(*_):
        passes.append(None)
        if len(passes) == nth and dist.get_rank() in ranks:
            raise OSError("no space")

    passes = []
    with pipe.transformer.register_forward_hook(hook):
        _must_fail(pipe)


def _fail_within_a_pass(pipe, ranks):
    failing = mock.Mock(side_effect=OSError("no space"))
    with mock.patch.object(step, "embed", failing if dist.get_rank() in ranks else step.embed):
        _must_fail(pipe)


def _must_fail(pipe):
    message = ""
    try:
        generate(pipe)
    except (OSError, shardsweep.ShardsweepError) as error:
        message = str(error)
    assert "no space" in message, message


def as_on_one_rank(model, call, **methods):
    """A lossy method gives what it does on one rank, and reports the same figures."""

    def run(pipe):
        output = guided(pipe, **call)
        figures = [getattr(pipe, name, 1.0) for name in ("blocks_run", "attention_kept")]
        assert min(figures) < 0.95, figures
        return [output, torch.tensor(figures)]

    return {
        "ours": run(shardsweep.parallelize(fresh(model), cfg=2, ulysses=2, **methods)),
        "untouched": on_first_rank(lambda: run(apply(fresh(model), Mesh(Layout(), "cpu"), **methods))),
    }


def broken_handover(model):
    """Each half keeps zeros in place of the other's prediction."""
    trade = Group.all_to_all

    def mistrade(self, x, send, receive):
        transfer = trade(self, x, send, receive)
        if 0 in send:
            transfer.wait().zero_()
        return transfer

    with mock.patch.object(Group, "all_to_all", mistrade), mock.patch.object(Checksums, "add"):
        return compare(model, "cfg2+ulysses2", once)


def share_of_the_arithmetic():
    """This rank's operations over those of the untouched pipeline."""

    def operations(pipe):
        texts = {"prompt_embeds": seeded(1, 2, WIDTH), "negative_prompt_embeds": -seeded(1, 2, WIDTH)}
        with FlopCounterMode(display=False) as counter:
            generate(pipe, 4, 8, prompt=None, negative_prompt=None, **texts)
        return counter.get_total_flops()

    return operations(shardsweep.parallelize(fresh("wan"), cfg=2, tensor=2)) / operations(fresh("wan"))


def passes_side_by_side(model, change=lambda pipe: pipe, call=None, **methods):
    """Count this rank's passes in two steps. No rank may begin one until all ranks have begun one."""

    def embed(*args):
        dist.barrier()
        return real(*args)

    pipe, real = shardsweep.parallelize(change(fresh(model)), cfg=2, ulysses=2, **methods), step.embed
    with mock.patch.object(step, "embed", side_effect=embed) as counted, warnings.catch_warnings():
        warnings.filterwarnings("error", "cfg=2")
        guided(pipe, **call or {})
    return counted.call_count


def whole_passes_side_by_side():
    """As `passes_side_by_side`, for a transformer that runs its own `forward`."""

    def rope(*args):
        dist.barrier()
        return real(*args)

    pipe = shardsweep.parallelize(fresh("wan i2v"), cfg=2, ulysses=2)
    kind = type(pipe.transformer.rope)
    real = kind.__call__
    with mock.patch.object(kind, "__call__", side_effect=rope, autospec=True) as counted:
        generate(pipe)
    return counted.call_count


def warnings_without_guidance():
    pipe = shardsweep.parallelize(fresh("flux"), cfg=2, ulysses=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        generate(pipe)
    return [str(warning.message) for warning in caught]


USES = [
    *((model, "cfg2+ulysses2", in_turn) for model in ("qwen", "hunyuan", "flux", "flux2", "wan22_5b")),
    ("wan", "cfg2+ulysses2", calls_that_differ),
    ("qwen", "cfg2+ring2", once),
    ("hunyuan", "cfg2+tensor2", two_prompts),
    ("flux", "cfg2+ring2", two_prompts),
    ("wan22", "cfg2+tensor2", guidance_in_some_steps),
    ("wan", "cfg2+ulysses2", reading_the_first_branch),
    ("wan", "cfg2+tensor2", changes_between_the_passes),
    ("wan", "cfg2+ulysses2", reading_on_some_ranks),
    ("wan", "cfg2+ulysses2", users_barriers),
    ("wan", "cfg2+ulysses2", after_failures),
    ("wan", "cfg2+ulysses2", tuned(first_block_cache)),
    ("wan22", "cfg2+ring2", sharded),
    ("qwen", "cfg2+ring2", tuned(in_turn)),
    ("flux", "cfg2+ulysses2", editing),
    ("flux", "cfg2+ring2", second_pipeline),
    ("longcat", "cfg2+ulysses2", users_adapter),
    ("wan i2v", "cfg2+ulysses2", guidance_in_some_steps_of_a_picture),
    ("wan i2v", "cfg2+ring2", offloaded(tuned(once), 0.5)),
    ("wan i2v", "cfg2+ulysses2", reading_the_first_branch),
    ("qwen 2511", "cfg2+ring2", once),
    ("qwen 2511", "cfg2+tensor2", attached_lora),
]
SPARSE = {"name": "blocks", "keep": 0.4, "warmup_steps": 1, "block_size": 4}
TAYLOR = {"name": "taylor", "interval": 2, "warmup_steps": 2}
PARITY = {f"guidance: {m} {d} {use.__name__}": partial(compare, m, d, use) for m, d, use in USES}
PARITY["guidance: cache in some steps"] = partial(as_on_one_rank, "wan22", SOME_STEPS, cache=TAYLOR)
PARITY["guidance: sparsity"] = partial(as_on_one_rank, "qwen", {}, sparsity=SPARSE)
SIDE_BY_SIDE = {
    "guidance: wan side by side": partial(passes_side_by_side, "wan"),
    "guidance: cached side by side": partial(passes_side_by_side, "qwen", cache="interval"),
    "guidance: editing side by side": partial(passes_side_by_side, "flux", kontext, EDIT),
    "guidance: whole passes side by side": whole_passes_side_by_side,
}
CASES = PARITY | SIDE_BY_SIDE
TWINS = {f"guidance: broken handover in {m}": partial(broken_handover, m) for m in ("wan", "wan i2v")}
CASES |= TWINS
CASES["guidance: arithmetic"] = share_of_the_arithmetic
CASES["guidance: none"] = warnings_without_guidance
