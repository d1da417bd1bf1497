"""This module finds and downloads the files that a key names, on disk or on the Hugging Face hub.

It turns each failure into a one-line message, and imports no torch.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from results.store.records import one_line
from workloads.spec import BadInput

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".bin", ".ckpt", ".pt", ".pth", ".gguf")


class NoSuchFile(BadInput):
    """NoSuchFile is raised if the hub has the repository, but not the file that was asked for."""

    def __init__(self, message: str, file: str) -> None:
        super().__init__(message)
        self.file = file


class OutOfReach(BadInput):
    """OutOfReach is raised if there is no network, and the cache lacks what was asked for."""


@dataclass(frozen=True)
class Source:
    """A Source is a file or a folder. `name` is an absolute path, or a hub id if there is a `revision`."""

    key: str  # the config key that gave it, for messages
    name: str
    revision: str | None = None
    path: str = ""  # within `name`

    def __truediv__(self, part: str) -> "Source":
        return replace(self, path=str(PurePosixPath(self.path, part)))

    def __str__(self) -> str:
        """Return the form that a plan stores, which `locate` can read back without a network."""
        pinned = f"{self.name}@{self.revision}" if self.revision else self.name
        return f"{pinned}/{self.path}" if self.path else pinned

    @property
    def setting(self) -> str:
        return f"{self.key}={self.name}"

    @property
    def local(self) -> Path:
        """Return the path that this source has on disk, or will have once it is downloaded."""
        if self.revision is None:
            return Path(self.name, self.path)
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        repository = repo_folder_name(repo_id=self.name, repo_type="model")
        return Path(constants.HF_HUB_CACHE, repository, "snapshots", self.revision, self.path).expanduser()

    def fetch(self) -> Path:
        """Download this file unless it is on disk, and return its path."""
        return download(self.name, self.revision, self.path, key=self.key) if self.revision else self.local

    def files(self, or_cached: bool = False) -> list[str]:
        """Return the names of this folder's files. With `or_cached`, list the cache if the hub is offline."""
        if self.revision:
            try:
                listed = map(PurePosixPath, list_files(self.name, self.revision, self.key))
                return sorted(file.name for file in listed if file.parent == PurePosixPath(self.path))
            except OutOfReach:
                if not (or_cached and self.local.parent.is_dir()):
                    raise
        return sorted(file.name for file in self.local.glob("[!.]*") if file.is_file())


def on_disk(name: str) -> Path | None:
    """Return the absolute path of an existing file or folder, or None if there is none of this name."""
    with suppress(OSError, RuntimeError, ValueError):
        path = Path(name).expanduser()
        if name and path.is_dir():
            return path.resolve()
        if path.is_file():  # a link keeps its name: in the hub's cache, its target has no suffix
            return path.parent.resolve() / path.name
    return None


def locate_model(key: str, name: str, revision: str | None, config_file: str) -> Source:
    """Return the source of a model, which is a folder or a hub id.

    A hub id is pinned to a commit by downloading its `config_file`.
    """
    path = on_disk(name)
    if path and path.is_dir():
        return Source(key, str(path))
    if path or not name or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise BadInput(f"{key}={name} is neither a folder nor a hub id such as owner/name")
    return Source(key, name, _commit(key, name, revision, config_file))


def locate(key: str, text: str) -> Source:
    """Return the source for a local path, for `owner/name[@revision][/path]` or for a link to the hub.

    A source on the hub is pinned to a commit.
    """
    if path := on_disk(text):
        return Source(key, str(path))
    if text.startswith((".", "/", "~")) or (text.count("/") < 2 and text.endswith(WEIGHT_SUFFIXES)):
        raise BadInput(f"{key}={text}: no such file or folder")
    from huggingface_hub import constants, parse_hf_uri

    with suppress(ValueError):
        uri = parse_hf_uri(text if "://" in text else f"hf://{text}", constants.ENDPOINT)
        if uri.type == "model":
            return Source(key, uri.id, _commit(key, uri.id, uri.revision), uri.path_in_repo)
    raise BadInput(f"{key}={text} is no file or folder, nor a hub id such as owner/name or owner/name/file")


def download(
    name: str, revision: str | None, file: str, offline: bool = False, key: str = "model.checkpoint"
) -> Path:
    """Download a file of the hub, and return its path. A cached file of a given commit needs no network."""
    from huggingface_hub import hf_hub_download

    with _explained(key, name, revision, file):
        return Path(hf_hub_download(name, file, revision=revision, local_files_only=offline))


@cache
def download_matching(source: Source, *patterns: str) -> Path:
    """Download the files of a model that match the patterns, and return the model's folder."""
    if source.revision:
        from huggingface_hub import snapshot_download

        with _explained(source.key, source.name, source.revision, " or ".join(patterns)):
            snapshot_download(source.name, revision=source.revision, allow_patterns=list(patterns))
    return source.local


@cache
def list_files(name: str, revision: str, key: str = "model.checkpoint") -> list[str]:
    from huggingface_hub import list_repo_files

    with _explained(key, name, revision, "all of its weights"):
        return list_repo_files(name, revision=revision)


@cache
def _commit(key: str, name: str, revision: str | None, small_file: str | None = None) -> str:
    """Return the commit that a revision names. It is cached, so that all points of a sweep get the same."""
    if small_file:
        return download(name, revision, small_file, key=key).parent.name
    from huggingface_hub import HfApi

    with _explained(key, name, revision, "it"):
        return str(HfApi().resolve_revision(name, revision=revision).resolved)


@contextmanager
def _explained(key: str, name: str, revision: str | None, wanted: str) -> Iterator[None]:
    """Turn any error of the hub's library into a `BadInput` that names the key and the fix."""
    from huggingface_hub import constants, errors

    setting = f"{key}={name}"
    try:
        yield
    except errors.RemoteEntryNotFoundError:
        raise NoSuchFile(f"{setting} has no {wanted}", wanted) from None
    except Exception as error:  # the hub's HTTP library, and so its errors, differ from version to version
        # The library reports some of the hub's refusals as a file that the cache lacks.
        answers = [cause for cause in (error, error.__cause__) if isinstance(cause, errors.HfHubHTTPError)]
        if answers:
            raise BadInput(f"{setting} {_refusal(answers[0], key, name, revision)}") from None
        if isinstance(error, errors.HFValidationError):
            raise BadInput(f"{setting} is neither a folder nor a hub id such as owner/name") from None
        unreached = (errors.LocalEntryNotFoundError, errors.RevisionResolutionError, ConnectionError)
        is_transport_error = any(base.__name__ == "TransportError" for base in type(error).__mro__)
        if isinstance(error, unreached) or is_transport_error:
            raise OutOfReach(
                f"{setting} is no folder, the hub is out of reach, and the cache ({constants.HF_HUB_CACHE}) "
                f"does not have {wanted}; run once where there is network"
            ) from None
        why = one_line(f"{type(error).__name__}: {error}", 200)
        raise BadInput(f"{setting} could not be fetched: {why}") from None


def _refusal(error: Any, key: str, name: str, revision: str | None) -> str:
    """Return the end of a message that says why the hub refused a request, and what to do about it."""
    from huggingface_hub import constants, errors

    status = error.response.status_code
    answer = one_line(f"{status} {error.server_message or error.response.reason_phrase}", 250)
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{name}"
        return f"is gated: accept its terms at {page}, then run `hf auth login` ({answer})"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "is no folder, and the hub has no such model (if it is private, run `hf auth login`)"
    if isinstance(error, errors.RevisionNotFoundError):
        if key.endswith(".checkpoint"):
            return f"has no {key.removesuffix('checkpoint')}revision={revision}"
        return f"has no @{revision}"
    if status in (401, 403):
        tokens = f"{constants.ENDPOINT}/settings/tokens"
        return (
            f"was refused by the hub ({answer}); let your token read it at {tokens}, then run `hf auth login`"
        )
    return f"could not be fetched: the hub answered {answer}"
