"""`vae=True`: spread decoding, among ranks that may be out of step."""

from collections.abc import Iterator
from typing import Any, TypeVar

from parallel.mesh import Mesh
from workloads.deploy.passes import Passes
from workloads.deploy.peers import Peers, describe
from workloads.diffusion import spread

T = TypeVar("T")


def why_not(pipe: Any) -> Iterator[str]:
    if (vae := getattr(pipe, "vae", None)) is None:
        yield f"vae=True spreads a pipeline's VAE, and {type(pipe).__name__} has none"
    elif isinstance(vae.decode, spread.SpreadDecode):
        yield f"this {type(vae).__name__} has been spread already; give each pipeline a VAE of its own"
    elif reason := spread.refusal(vae):
        yield reason


def apply(pipe: Any, mesh: Mesh, peers: Peers, passes: Passes) -> None:
    """The tiles are the VAE's own, or those that the user has set."""
    pipe.vae.enable_tiling()
    pipe.vae.decode = _Decode(pipe.vae, mesh, peers, passes)


class _Decode(spread.SpreadDecode):
    """Refuses, before any tile is sent, a call that some rank does not make alike."""

    def __init__(self, vae: Any, mesh: Mesh, peers: Peers, passes: Passes) -> None:
        super().__init__(vae, mesh)
        self._peers, self._passes = peers, passes

    def __call__(self, *args: Any, **options: Any) -> Any:
        peers, contents = self._peers, not self._peers.in_call
        with peers.together():
            if peers.size > 1:
                tiling = {k: repr(x) for k, x in vars(self._vae).items() if k.startswith(("tile_", "use_"))}
                peers.agree("decoding", {"the latent": describe([args, options], contents)} | tiling)
                if call := self._passes.call:
                    call.checksums.add({"the latent to decode": [args, options]})
            return super().__call__(*args, **options)

    def _gather(self, thing: T) -> list[T]:
        return self._peers.exchange("sharing tiles", thing)
