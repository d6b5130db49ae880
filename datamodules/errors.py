"""The one exception that stands for a user's mistake."""


class DataError(ValueError):
    """A mistake in the data or its settings. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """A library's explanation, short enough to quote in a `DataError`."""
    lines = str(error).strip().splitlines()
    return lines[0].split(". ")[0][:200].rstrip(".") if lines else type(error).__name__
