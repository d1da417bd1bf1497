"""This module tells whether two points ran the same code, from the fingerprints in their records."""

from collections.abc import Iterable, Mapping

Code = Mapping[str, str]  # a digest for each source file, and one for shardsweep itself

_AND = "+"  # joins the digests of a file that ran in several versions


def combined(codes: Iterable[Code]) -> dict[str, str]:
    """Merge the fingerprints of several runs or ranks. A file that differed gets all of its digests."""
    found: dict[str, str] = {}
    for code in codes:
        for name, digest in code.items():
            if found.setdefault(name, digest) != digest:
                found[name] = _AND.join(sorted({*found[name].split(_AND), *digest.split(_AND)}))
    return found


def mixed(code: Code) -> list[str]:
    """Return the files that ran in more than one version."""
    return sorted(name for name, digest in code.items() if _AND in digest)


def differing(ours: Code, theirs: Code) -> list[str]:
    """Return the files that both sides ran, but in different versions.

    A file that only one side ran is no difference, since a sweep may compare two attention functions.
    """
    shared = ours.keys() & theirs.keys()
    return sorted(name for name in shared if ours[name] != theirs[name] or _AND in ours[name])
