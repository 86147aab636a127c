"""Where the commands print their tables."""

from rich.console import Console

_PIPED_WIDTH = 140


def console() -> Console:
    """It takes text literally, so brackets and colons in a user's names stay as they are."""
    out = Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = _PIPED_WIDTH
    return out
