"""Short forms of long names, which keep what tells them apart."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from compile_budget.log.queries import module_label

_WORD = re.compile(r"[^./:_\- ]{1,12}[./:_\- ]?|.", re.DOTALL)


def shortened(names: Iterable[str], width: int) -> dict[str, str]:
    """Map each name to a form of about `width` characters that still differs from the others.

    Words at which no other name branches off are left out until it fits. Indices stay.
    """
    words = {name: _WORD.findall(name) for name in names}
    followers = defaultdict(set)
    for each in words.values():
        for place, word in enumerate(each):
            followers[tuple(each[:place])].add(word)
    short = {}
    for name, each in words.items():
        kept, excess = [*each], len(name) - width
        for place, word in enumerate(each[:-2]):
            is_telling = len(followers[tuple(each[:place])]) > 1 or word.rstrip(".").isdigit()
            if excess > 0 and not is_telling:
                is_first = place == 0 or kept[place - 1] == each[place - 1]
                kept[place], excess = "…" * is_first, excess - len(word) + is_first
        short[name] = "".join(kept)
    return short


def short_modules(modules: pd.Series, width: int = 34) -> pd.Series:
    """Return each module's label, shortened to about `width` characters."""
    labels = modules.fillna("").map(module_label)
    return labels.map(shortened(labels.unique(), width))
