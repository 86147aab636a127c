"""Write the stored results into the docs, between `<!-- figures: NAME -->` and `<!-- end -->`."""

import re
from pathlib import Path
from typing import Any

from benchmarks import frontier_tables, solver_tables
from benchmarks.results import ROOT, Rows

_MARKED = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def markdown(rows: Rows) -> str:
    if not rows:
        return "None.\n"
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def machines(by_result: dict[str, str]) -> Rows:
    return [{"measured on": machine} for machine in sorted(set(by_result.values()))]


def tables(stored: dict[str, Any]) -> dict[str, Rows]:
    found = stored["tables"] | solver_tables.tables(stored["solvers"])
    return found | (frontier_tables.tables(stored["frontier"]) if "frontier" in stored else {})


def pages(stored: dict[str, Any]) -> dict[Path, str]:
    """Return each page's text, with its figures brought up to date."""
    found = tables(stored) | {"machines": machines(stored["machines"])}
    texts = {name: markdown(rows) for name, rows in found.items()}
    return {
        page: _MARKED.sub(
            lambda found: found[1] + texts.get(found[2], "Not measured yet.\n") + found[3],
            page.read_text(),
        )
        for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    }


def rewrite(stored: dict[str, Any]) -> None:
    for page, text in pages(stored).items():
        page.write_text(text)
