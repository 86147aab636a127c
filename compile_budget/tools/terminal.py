"""Create the console on which the commands print their tables."""

from rich.console import Console

# Rich assumes 80 columns for a pipe, which would fold the cells of our widest tables.
_PIPED_WIDTH = 140


def console() -> Console:
    """Return a console that takes text literally, so brackets and colons in names survive."""
    out = Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = _PIPED_WIDTH
    return out
