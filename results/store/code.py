"""Whether two points ran the same code, by the fingerprints in their records."""

from collections.abc import Iterable, Mapping

Code = Mapping[str, str]  # a digest for each source file, and one for shardsweep itself

_AND = "+"  # joins the digests of a file that ran in several versions


def combined(codes: Iterable[Code]) -> dict[str, str]:
    """The code of several runs or ranks together."""
    found: dict[str, str] = {}
    for code in codes:
        for name, digest in code.items():
            if found.setdefault(name, digest) != digest:
                found[name] = _AND.join(sorted({*found[name].split(_AND), *digest.split(_AND)}))
    return found


def mixed(code: Code) -> list[str]:
    """The files that ran in more than one version."""
    return sorted(name for name, digest in code.items() if _AND in digest)


def differing(ours: Code, theirs: Code) -> list[str]:
    """The files that both ran, but not in one same version.

    A file that only one ran is no difference: two attention functions are there to be compared.
    """
    return mixed(
        combined({name: code[name] for name in ours.keys() & theirs.keys()} for code in (ours, theirs))
    )
