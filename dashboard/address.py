"""The view, as the page's address holds it.

What the reader chose stays. What they did not choose is written to the address too, so that a
copy of it shows the same later, but the open page follows the log.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import streamlit as st

_SHARED = ("example", "model", "limit", "plan")  # These last from page to page.
# Streamlit makes an entry in the history for each change of address. One that only fills in the
# last, with no click or key since, replaces it, or else Back would stop at both.
_FILL_IN_PLACE = """<script>
if (!history.pushEntry) {
  let wasTouched = false;
  for (const event of ["pointerdown", "keydown"]) {
    addEventListener(event, () => (wasTouched = true), true);
  }
  history.pushEntry = history.pushState;
  history.pushState = (state, title, url) => {
    const isSamePage = new URL(url, location).pathname === location.pathname;
    history[isSamePage && !wasTouched ? "replaceState" : "pushEntry"](state, title, url);
    wasTouched = false;
  };
}
</script>"""
Values = dict[str, list[str]]


@dataclass
class _View:
    page: str | None = None
    chosen: Values = field(default_factory=dict)
    shown: Values = field(default_factory=dict)
    written: Values = field(default_factory=dict)
    clicked: Values = field(default_factory=dict)  # since the last run
    pages: Mapping[str, Any] = field(default_factory=dict)
    is_new: bool = True  # The tab has just been opened or reloaded.


def _view() -> _View:
    return st.session_state.setdefault("address", _View())


def read(page: str, pages: Mapping[str, Any]) -> None:
    st.html(_FILL_IN_PLACE, unsafe_allow_javascript=True)
    view, given = _view(), {name: st.query_params.get_all(name) for name in st.query_params}
    view.is_new = view.page is None
    if (page, given) != (view.page, view.written):
        last = view.chosen | view.written
        view.chosen = given or {name: last[name] for name in _SHARED if name in last}
    view.chosen = {name: each for name, each in (view.chosen | view.clicked).items() if each}
    view.page, view.pages, view.written, view.clicked = page, pages, given, {}
    view.shown = {name: view.chosen[name] for name in _SHARED if name in view.chosen}


def write() -> None:
    view = _view()
    shown = {name: values for name, values in view.shown.items() if values}
    if shown != view.written:
        st.query_params.from_dict(shown)
        view.written = shown


def is_new() -> bool:
    return _view().is_new


def values(name: str) -> list[str]:
    return _view().chosen.get(name, [])


def value(name: str) -> str:
    return next(iter(values(name)), "")


def show(name: str, *shown: str, stays: bool | None = None) -> None:
    """`stays` makes it count as the reader's choice, or no longer."""
    view = _view()
    view.shown[name] = [*filter(None, shown)]
    if stays is not None:
        view.chosen[name] = view.shown[name] if stays else []


def choose(clears: Sequence[str] = (), **chosen: str | Sequence[str]) -> None:
    """For a widget's callback. `clears` are the choices that depend on these."""
    lists = {name: [x] if isinstance(x, str) else x for name, x in chosen.items()}
    _view().clicked |= {name: [] for name in clears}
    _view().clicked |= {name: [*filter(None, each)] for name, each in lists.items()}


def bound(
    name: str,
    current: Any,
    as_text: Any = lambda x: x,
    clears: Sequence[str] = (),
    widget: str = "widget",
) -> Any:
    """A widget's arguments, so that it shows `current` and writes a change to the address."""
    key = f"{widget} {name}"
    if st.session_state.get(key) != current:
        st.session_state[key] = current
    return {
        "key": key,
        "on_change": lambda: choose(clears, **{name: as_text(st.session_state[key])}),
    }


def link(place: Any, page: str, label: str, **chosen: str) -> None:
    view = _view()
    shared = {name: view.shown[name] for name in _SHARED if view.shown.get(name)}
    place.page_link(
        view.pages[page], label=label, icon=":material/arrow_forward:", query_params=shared | chosen
    )
