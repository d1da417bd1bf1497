"""What a sweep ran on."""

from collections import defaultdict

from results.tables.merge import Merge


def environment(merge: Merge) -> dict[str, str]:
    """Devices, hosts and versions. Where ranks differ, every value is listed."""
    found: dict[str, set[str]] = defaultdict(set)
    for state in merge.states.values():
        for record in state.records:
            for name, value in {
                "device name": record.device,
                "host": record.host,
                **record.environment,
                **record.conditions,
            }.items():
                if value:
                    found[name].add(value)
    return {name: ", ".join(sorted(values)) for name, values in found.items()}
