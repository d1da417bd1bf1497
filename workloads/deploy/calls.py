"""This module wraps each call of a split pipeline and of its transformer, to keep the ranks in step."""

import functools
import inspect
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from parallel.torch_internals import tree_leaves
from workloads.deploy import lora
from workloads.deploy.passes import Passes
from workloads.deploy.peers import Disagreement, Peers, describe
from workloads.diffusion.adapter import Arguments
from workloads.spec import BadInput


class Runner(Protocol):
    """A Runner makes the forward pass of a split transformer."""

    def refresh(self) -> None:
        """Follow what the user has changed in the transformer since the last call, or refuse it."""

    def __call__(self, given: Arguments) -> Any: ...


class Forward:
    """A Forward replaces a transformer's `forward`. It checks the arguments, and passes them to `run`."""

    def __init__(self, net: Any, run: Runner, peers: Peers, passes: Passes) -> None:
        functools.update_wrapper(self, net.forward, updated=())
        self._signature, self._place = inspect.signature(net.forward), f"calling {type(net).__name__}"
        self._net, self._run, self._peers, self._passes = net, run, peers, passes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        peers, call = self._peers, self._passes.call
        # Reading values waits for the device, so it is left out where the pipeline's call has been checked.
        contents = not peers.in_call
        with peers.together():
            given = _by_name(self._signature, args, kwargs)
            device = next(self._net.parameters()).device
            _require_no_gradient(self._net, given)
            if call is None or self._net not in call.refreshed:
                self._run.refresh()
            if call:
                call.refreshed.add(self._net)
            facts = {}
            if peers.size > 1:
                facts = {name: describe(x, contents) for name, x in given.items()}
                if call:
                    call.checksums.add(given)
            # Triton, NCCL and CUDA graphs go by the current device, which the user need not have set.
            on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
            checked = self._passes.branches.checked(self._place, facts)
            with on_device, checked, torch.inference_mode(False), torch.no_grad():
                return self._run(given)


def _require_no_gradient(net: Any, given: Arguments) -> None:
    if not torch.is_grad_enabled():
        return
    for name, value in given.items():
        if any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(value)):
            raise BadInput(
                f"a parallel {type(net).__name__} computes no gradients, and {name} requires one; "
                "call it under torch.no_grad()"
            )


def keep_in_step(pipe: Any, nets: Mapping[str, Any], peers: Peers, passes: Passes) -> None:
    """Have the ranks check their arguments, and share their noise, at each call of this pipeline.

    Python looks `__call__` up on the class, so the pipeline gets a new subclass with the same name.
    """
    base = type(pipe)
    signature, place = inspect.signature(pipe.__call__), f"calling {base.__name__}"

    @functools.wraps(base.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is not pipe:  # built from `type(pipe)`, out of other parts
            return base.__call__(self, *args, **kwargs)
        with peers.together(), passes.generation(pipe) as this_call:
            for name, net in nets.items():
                if getattr(pipe, name) is not net:
                    raise BadInput(f"the pipeline's {name} was replaced after parallelize; build it again")
            given = _by_name(signature, args, kwargs)
            has_callback = any("callback" in name and callable(x) for name, x in given.items())
            this_call.has_callback = any(peers.exchange(place, has_callback))
            if peers.size == 1:
                return base.__call__(pipe, *args, **kwargs)
            peers.agree(place, _facts(pipe, nets, given))
            first_net = next(iter(nets.values()))
            device = next(first_net.parameters()).device
            _require_separate_gpus(peers, device)
            with _same_noise(peers, device):
                result = base.__call__(pipe, *args, **kwargs)
            this_call.checksums.compare(peers, "at the end of the call")
            return result

    pipe.__class__ = type(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


def _by_name(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    signature.bind(*args, **kwargs)  # raises what the call would
    return dict(zip(signature.parameters, args, strict=False)) | kwargs


def _facts(pipe: Any, nets: Mapping[str, Any], given: Arguments) -> dict[str, str]:
    """Describe everything that decides a call's result.

    Callbacks are left out, as one rank may show progress.
    """
    facts = {name: describe(x) for name, x in given.items() if x is not None and "callback" not in name}
    scheduler = getattr(pipe, "scheduler", None)
    if scheduler is not None:
        facts["scheduler"] = type(scheduler).__name__
        settings = getattr(scheduler, "config", {})
        facts |= {f"the scheduler's {key}": describe(x) for key, x in settings.items() if key[0] != "_"}
    return facts | {f"the {name}'s LoRAs": repr(lora.state(net)) for name, net in nets.items()}


def _require_separate_gpus(peers: Peers, device: torch.device) -> None:
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    gpu = f"{host} {torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None
    gpus = peers.exchange("comparing devices", gpu)
    if any(gpus) and len(set(gpus) - {None}) < len(gpus):
        raise Disagreement(
            "each rank needs a GPU of its own: move the pipeline with "
            "pipe.to(f\"cuda:{os.environ['LOCAL_RANK']}\")"
        )


@contextmanager
def _same_noise(peers: Peers, device: torch.device) -> Iterator[None]:
    """Give every rank the state of rank 0's default generators, and restore any that differed afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    first = peers.exchange("sharing noise", [state.numpy() for state in states])[0]
    borrowed: list[tuple[torch.Generator, Tensor]] = []
    for generator, state, wanted in zip(generators, states, map(torch.tensor, first), strict=True):
        if not torch.equal(state, wanted):
            generator.set_state(wanted)
            borrowed.append((generator, state))
    try:
        yield
    finally:
        for generator, state in borrowed:
            generator.set_state(state)
