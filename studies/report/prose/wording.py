"""Lists in a report's sentences."""

MAX_NAMES = 6


def listed(names: list[str]) -> str:
    """As in "a, b and c"."""
    if len(names) > MAX_NAMES:
        names = [*names[: MAX_NAMES - 1], f"{len(names) - MAX_NAMES + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
