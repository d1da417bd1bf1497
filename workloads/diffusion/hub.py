"""The Hugging Face hub and its cache, with each failure in one line. No torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from results.records import one_line
from workloads.spec import BadInput


def download(name: str, revision: str | None, file: str, offline: bool = False) -> Path:
    """Where `file` lies in the cache. A cached file of a given commit takes no network."""
    from huggingface_hub import hf_hub_download

    with _explained(name, revision, file):
        return Path(hf_hub_download(name, file, revision=revision, local_files_only=offline))


def list_files(name: str, revision: str) -> list[str]:
    from huggingface_hub import list_repo_files

    with _explained(name, revision, "all of its weights"):
        return list_repo_files(name, revision=revision)


@contextmanager
def _explained(name: str, revision: str | None, wanted: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError:
        why = f"is gated: accept its terms at {constants.ENDPOINT}/{name}, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        why = "is no folder, and the hub has no such model (if it is private, run `hf auth login`)"
    except errors.RevisionNotFoundError:
        why = f"has no model.revision={revision}"
    except errors.RemoteEntryNotFoundError:
        why = f"is not a whole diffusers pipeline: no {wanted}"
    except errors.HFValidationError:
        why = "is neither a folder nor a hub id such as owner/name"
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        why = (
            f"is no folder, the hub is out of reach, and the cache ({constants.HF_HUB_CACHE}) "
            f"does not have {wanted}; run once where there is network"
        )
    except Exception as error:  # the hub's HTTP library, and so its errors, differ from version to version
        why = f"could not be fetched: {one_line(f'{type(error).__name__}: {error}', 200)}"
    else:
        return
    raise BadInput(f"model.checkpoint={name} {why}")
