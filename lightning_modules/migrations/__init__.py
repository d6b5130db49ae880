"""Upgrades what earlier releases stored, as it is read.

Format 1 has two forms: as version 0.1 wrote it, and as 0.2 extended it. Format 2 adds the record.
"""

from attention import require

FORMAT = 2


def is_current(found: object, name: object) -> bool:
    """Refuses a format that only a later release can read."""
    require(
        isinstance(found, int) and found <= FORMAT,
        f"{name} has the format {found} of a newer attnlab, and this one reads up to {FORMAT}. "
        "Upgrade attnlab.",
    )
    return found == FORMAT
