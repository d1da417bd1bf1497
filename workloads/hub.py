"""Files that a key names, on disk or on the Hugging Face hub. Each failure is one line. No torch."""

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
    """The hub has the repository, but not this file."""

    def __init__(self, message: str, file: str) -> None:
        super().__init__(message)
        self.file = file


class OutOfReach(BadInput):
    """There is no network, and the cache does not have what was asked for."""


@dataclass(frozen=True)
class Source:
    """A file or folder. `name` is an absolute path, or a hub id if there is a `revision`."""

    key: str  # the config key that gave it, for messages
    name: str
    revision: str | None = None
    path: str = ""  # within `name`

    def __truediv__(self, part: str) -> "Source":
        return replace(self, path=str(PurePosixPath(self.path, part)))

    def __str__(self) -> str:
        """As a plan stores it. `locate` reads this back with no network."""
        return "/".join(filter(None, ["@".join(filter(None, [self.name, self.revision])), self.path]))

    @property
    def setting(self) -> str:
        return f"{self.key}={self.name}"

    @property
    def local(self) -> Path:
        """Where it lies, or will once it is downloaded. Needs no network."""
        if self.revision is None:
            return Path(self.name, self.path)
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        repository = repo_folder_name(repo_id=self.name, repo_type="model")
        return Path(constants.HF_HUB_CACHE, repository, "snapshots", self.revision, self.path).expanduser()

    def fetch(self) -> Path:
        """Download this file, unless it is on disk."""
        return download(self.name, self.revision, self.path, key=self.key) if self.revision else self.local

    def files(self, or_cached: bool = False) -> list[str]:
        """The names of this folder's files. With `or_cached` and no network, of those in the cache."""
        if self.revision:
            try:
                listed = map(PurePosixPath, list_files(self.name, self.revision, self.key))
                return sorted(file.name for file in listed if file.parent == PurePosixPath(self.path))
            except OutOfReach:
                if not (or_cached and self.local.parent.is_dir()):
                    raise
        return sorted(file.name for file in self.local.glob("[!.]*") if file.is_file())


def on_disk(name: str) -> Path | None:
    """The absolute path of a file or folder that exists."""
    with suppress(OSError, RuntimeError, ValueError):
        path = Path(name).expanduser()
        if name and path.is_dir():
            return path.resolve()
        if path.is_file():  # a link keeps its name: in the hub's cache, its target has no suffix
            return path.parent.resolve() / path.name
    return None


def locate_model(key: str, name: str, revision: str | None, config_file: str) -> Source:
    """A folder, or a hub id pinned to the commit of which `config_file` is downloaded."""
    if (path := on_disk(name)) and path.is_dir():
        return Source(key, str(path))
    if path or not name or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise BadInput(f"{key}={name} is neither a folder nor a hub id such as owner/name")
    return Source(key, name, _commit(key, name, revision, config_file))


def locate(key: str, text: str) -> Source:
    """A file, a folder, `owner/name[@revision][/path]` or a link to the hub, pinned to a commit."""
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
    """Where `file` lies in the cache. A cached file of a given commit takes no network."""
    from huggingface_hub import hf_hub_download

    with _explained(key, name, revision, file):
        return Path(hf_hub_download(name, file, revision=revision, local_files_only=offline))


@cache
def download_matching(source: Source, *patterns: str) -> Path:
    """A model's folder, with those of its files that match."""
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
    """The commit that a revision names. Asked once, so that every point of a sweep gets the same."""
    if small_file:
        return download(name, revision, small_file, key=key).parent.name
    from huggingface_hub import HfApi

    with _explained(key, name, revision, "it"):
        return str(HfApi().resolve_revision(name, revision=revision).resolved)


@contextmanager
def _explained(key: str, name: str, revision: str | None, wanted: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    setting = f"{key}={name}"
    try:
        yield
    except errors.RemoteEntryNotFoundError:
        raise NoSuchFile(f"{setting} has no {wanted}", wanted) from None
    except Exception as error:  # the hub's HTTP library, and so its errors, differ from version to version
        # The library reports some of the hub's refusals as a file that the cache lacks.
        answers = [e for e in (error, error.__cause__) if isinstance(e, errors.HfHubHTTPError)]
        if answers:
            raise BadInput(f"{setting} {_refusal(answers[0], key, name, revision)}") from None
        if isinstance(error, errors.HFValidationError):
            raise BadInput(f"{setting} is neither a folder nor a hub id such as owner/name") from None
        unreached = (errors.LocalEntryNotFoundError, errors.RevisionResolutionError, ConnectionError)
        if isinstance(error, unreached) or any(k.__name__ == "TransportError" for k in type(error).__mro__):
            raise OutOfReach(
                f"{setting} is no folder, the hub is out of reach, and the cache ({constants.HF_HUB_CACHE}) "
                f"does not have {wanted}; run once where there is network"
            ) from None
        why = one_line(f"{type(error).__name__}: {error}", 200)
        raise BadInput(f"{setting} could not be fetched: {why}") from None


def _refusal(error: Any, key: str, name: str, revision: str | None) -> str:
    """What the hub answered, and what to do about it."""
    from huggingface_hub import constants, errors

    status = error.response.status_code
    said = one_line(f"{status} {error.server_message or error.response.reason_phrase}", 250)
    if isinstance(error, errors.GatedRepoError):
        return f"is gated: accept its terms at {constants.ENDPOINT}/{name}, then run `hf auth login` ({said})"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "is no folder, and the hub has no such model (if it is private, run `hf auth login`)"
    if isinstance(error, errors.RevisionNotFoundError):
        has_key = key.endswith(".checkpoint")
        return (
            f"has no {key.removesuffix('checkpoint')}revision={revision}"
            if has_key
            else f"has no @{revision}"
        )
    if status in (401, 403):
        tokens = f"{constants.ENDPOINT}/settings/tokens"
        return (
            f"was refused by the hub ({said}); let your token read it at {tokens}, then run `hf auth login`"
        )
    return f"could not be fetched: the hub answered {said}"
