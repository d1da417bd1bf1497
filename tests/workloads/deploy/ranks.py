"""Runs every case on four ranks that are forked after one import, and saves what each rank got.

python -m tests.workloads.deploy.ranks FOLDER quick|long [PART OF A CASE'S NAME]
"""

import gc
import socket
import sys
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import diffusers
import torch
import torch.distributed as dist
import transformers

from shardsweep import ShardsweepError
from tests.workloads.deploy import (
    adapter_cases,
    built,
    guidance_cases,
    offload_cases,
    plan_cases,
    refusal_cases,
    vae_cases,
)

RANKS = 4
CASES = adapter_cases.CASES | guidance_cases.CASES | offload_cases.CASES
CASES |= plan_cases.CASES | vae_cases.CASES | refusal_cases.CASES


def _all_but_every(nth, names):
    return [name for index, name in enumerate(names) if index % nth]


# Only `make test-long` runs these: most of the grids of models and layouts, and the slowest single cases.
LONG = {
    *_all_but_every(4, [f"{m} {d} once" for m in adapter_cases.ADAPTED for d in adapter_cases.PURE]),
    *_all_but_every(5, adapter_cases.TWINS),
    *_all_but_every(3, [f"plan {m} {d}" for m, d in plan_cases.RUNS if not plan_cases.refusal(m, d)]),
    *_all_but_every(7, [f"broken plan {m} {d}" for m, d in plan_cases.TWINS]),
    *(f"{model} ulysses2+tensor2 scaled_lora" for model in ("qwen", "flux2", "z_image", "hunyuan")),
    *(f"guidance: {model} cfg2+ulysses2 in_turn" for model in ("qwen", "flux", "flux2", "wan22_5b")),
    "guidance: hunyuan cfg2+tensor2 two_prompts",
    "guidance: flux cfg2+ring2 two_prompts",
    "guidance: wan22 cfg2+ring2 sharded",
    "guidance: longcat cfg2+ulysses2 users_adapter",
    "planned qwen ring2+tensor2 attached_lora",
    "planned qwen ulysses2+tensor2 traced once",
}


def run(rank, listener, folder, names):
    torch.set_num_threads(1)
    patience = timedelta(seconds=120)
    server = {"is_master": True, "master_listen_fd": listener.fileno()} if rank == 0 else {}
    store = dist.TCPStore(*listener.getsockname(), RANKS, timeout=patience, **server)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=patience)
    results = {}
    for name, case in CASES.items():
        if name in names:
            start = time.perf_counter()
            try:
                results[name] = case()
            except ShardsweepError as error:
                results[name] = f"refused: {error}"
            except Exception:
                results[name] = traceback.format_exc()
            if rank == 0:
                print(f"{time.perf_counter() - start:5.2f} s {name}", flush=True)
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()


if __name__ == "__main__":
    diffusers.logging.set_verbosity_error()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    built.build_all()
    folder, size, part = Path(sys.argv[1]), sys.argv[2], "".join(sys.argv[3:])
    names = [name for name in CASES if part in name and (size == "long" or name not in LONG)]
    if any("traced" in name for name in names):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # its imports, once for all ranks
    gc.freeze()
    arguments = socket.create_server(("127.0.0.1", 0)), folder, names
    torch.multiprocessing.start_processes(run, arguments, RANKS, start_method="fork")
