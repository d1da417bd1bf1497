"""This module implements `parallelize(vae=True)`, which spreads the VAE's decoding over the ranks."""

from collections.abc import Iterator
from typing import Any, TypeVar

from parallel.mesh import Mesh
from workloads.deploy.passes import Passes
from workloads.deploy.peers import Peers, describe
from workloads.diffusion import spread

T = TypeVar("T")


def why_not(pipe: Any) -> Iterator[str]:
    """Yield the reason why this pipeline's decoding cannot be spread, if there is one."""
    vae = getattr(pipe, "vae", None)
    if vae is None:
        yield f"vae=True spreads a pipeline's VAE, and {type(pipe).__name__} has none"
    elif isinstance(vae.decode, spread.SpreadDecode):
        yield f"this {type(vae).__name__} has been spread already; give each pipeline a separate VAE"
    elif reason := spread.refusal(vae):
        yield reason


def apply(pipe: Any, mesh: Mesh, peers: Peers, passes: Passes) -> None:
    """Spread the pipeline's decoding. The tiles keep the size that the VAE or the user has set."""
    pipe.vae.enable_tiling()
    pipe.vae.decode = _Decode(pipe.vae, mesh, peers, passes)


class _Decode(spread.SpreadDecode):
    """A _Decode checks that all ranks make the same call before any tile is sent."""

    def __init__(self, vae: Any, mesh: Mesh, peers: Peers, passes: Passes) -> None:
        super().__init__(vae, mesh)
        self._peers, self._passes = peers, passes

    def __call__(self, *args: Any, **options: Any) -> Any:
        peers = self._peers
        contents = not peers.in_call  # inside a call, checksums compare the values without waiting
        with peers.together():
            if peers.size > 1:
                tiling = {k: repr(x) for k, x in vars(self._vae).items() if k.startswith(("tile_", "use_"))}
                peers.agree("decoding", {"the latent": describe([args, options], contents)} | tiling)
                if call := self._passes.call:
                    call.checksums.add({"the latent to decode": [args, options]})
            return super().__call__(*args, **options)

    def _gather(self, thing: T) -> list[T]:
        return self._peers.exchange("sharing tiles", thing)
