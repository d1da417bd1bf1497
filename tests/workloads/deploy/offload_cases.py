"""`offload` on four ranks, each case set against the untouched pipeline."""

import re
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import shardsweep
from tests.workloads.deploy.adapter_cases import compare, first_block_cache, once, quantized, sizes, tuned
from tests.workloads.deploy.built import fresh, generate
from tests.workloads.deploy.parity import layout, on_first_rank
from workloads import memory
from workloads.offloading.host import Region


def offloaded(use, share):
    def run(pipe, split):
        return use(pipe, partial(split, offload=share))

    run.__name__ = f"{use.__name__} with offload={share}"
    return run


def both_transformers(pipe, split):
    split(pipe)
    return [generate(pipe, num_inference_steps=4), generate(pipe, 2, 7, num_inference_steps=4)]


def lost_on_the_host(pipe, split):
    """The twin: it shows that the blocks really run on what the host holds."""
    regions = []
    build = Region.__init__
    with mock.patch.object(
        Region, "__init__", lambda self, *given: (build(self, *given), regions.append(self))[0]
    ):
        split(pipe, offload=0.5)
    if regions:
        dist.barrier()
        regions[-1].tensor.zero_()
        dist.barrier()
    return [generate(pipe)]


def one_rank_differs():
    """No check of `parallelize` reads the end of a weight. The others' ranks must not get this rank's."""
    pipe = fresh("flux")
    weight = pipe.transformer.transformer_blocks[0].attn.to_out[0].weight
    if dist.get_rank() == 3:
        weight.data[-1, -1] = 7
    wanted = weight.detach().clone()
    shardsweep.parallelize(pipe, ulysses=4, offload=1)
    source = pipe.transformer.transformer_blocks[0].weight_source
    with source.holding(source.fetch().wait()):
        return torch.equal(pipe.transformer.transformer_blocks[0].attn.to_out[0].weight, wanted)


def files_in_memory(degrees):
    """The names of the files that this rank has mapped while the pipeline lives, and once it has gone."""

    def mapped():
        memory.collect()
        return set(re.findall(r"memfd:shardsweep-\S+", Path("/proc/self/maps").read_text()))

    before = mapped()
    pipe = shardsweep.parallelize(fresh("wan"), **layout(degrees), offload=1)
    during = mapped() - before
    del pipe
    return sorted(during), sorted(mapped() - before)


def too_little_on_one_rank():
    pipe = fresh("flux")
    free = 0 if dist.get_rank() == 3 else 2**40
    with (
        mock.patch("workloads.offloading.host.free_host_bytes", return_value=free),
        mock.patch("workloads.offloading.blocks.private_bytes", return_value=0),
    ):
        try:
            shardsweep.parallelize(pipe, ulysses=4, offload=1)
        except shardsweep.ShardsweepError as error:
            message = str(error)
    ours = [generate(shardsweep.parallelize(pipe, ulysses=4))]
    return {"message": message, "ours": ours, "untouched": on_first_rank(lambda: [generate(fresh("flux"))])}


USES = [
    ("flux", "ulysses2+ring2", tuned(offloaded(sizes, 0.5))),
    ("pixart", "cfg2+tensor2", offloaded(once, 1)),
    ("wan22", "ulysses4", offloaded(both_transformers, 0.5)),
    ("wan", "ulysses2+tensor2", offloaded(first_block_cache, 1)),
    ("wan22", "cfg2+ulysses2", offloaded(both_transformers, 0.5)),
    ("planned qwen", "ulysses2+tensor2", offloaded(once, 0.5)),
    ("flux", "ring4", offloaded(quantized, 1)),
    *(
        (model, "ulysses4", offloaded(once, 1))
        for model in ("dit", "sd35", "qwen", "flux2", "z_image", "hunyuan")
    ),
]
PARITY = {f"{m} {d} {use.__name__}": partial(compare, m, d, use) for m, d, use in USES}
CASES = PARITY | {
    "offload with a block lost": partial(compare, "flux", "ulysses4", lost_on_the_host),
    "offload where one rank differs": one_rank_differs,
    "offload's files under ulysses4": partial(files_in_memory, "ulysses4"),
    "offload's files under ulysses2+tensor2": partial(files_in_memory, "ulysses2+tensor2"),
    "offload with too little memory": too_little_on_one_rank,
}
