"""Keep the reader's choices in the page's address, as query parameters.

What the reader chose stays. Defaults are written to the address too, so that a copy of it shows the
same later, but on the open page they follow the log.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import streamlit as st

_SHARED = ("example", "model", "limit", "plan")  # These last from page to page.
# Streamlit adds to the browser's history at each change of address. A change with no click or key
# before it only fills in defaults, so it replaces the last entry, or Back would stop at both.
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
    """One browser tab's query parameters, which are kept from one run of the script to the next."""

    page: str | None = None
    chosen: Values = field(default_factory=dict)  # The reader asked for these.
    shown: Values = field(default_factory=dict)  # The page shows these, defaults included.
    written: Values = field(default_factory=dict)  # The address holds these now.
    clicked: Values = field(default_factory=dict)  # Widgets set these since the last run.
    pages: Mapping[str, Any] = field(default_factory=dict)
    is_new: bool = True  # The tab has just been opened or reloaded.


def _view() -> _View:
    return st.session_state.setdefault("address", _View())


def read(page: str, pages: Mapping[str, Any]) -> None:
    """Take the reader's choices from the address and from the widgets, before a page is drawn.

    `page` is the open page's title, and `pages` maps each title to its Streamlit page.
    """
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
    """Put what the page has shown into the address, once the page is drawn."""
    view = _view()
    shown = {name: values for name, values in view.shown.items() if values}
    if shown != view.written:
        st.query_params.from_dict(shown)
        view.written = shown


def is_new() -> bool:
    """Return whether the tab has just been opened or reloaded."""
    return _view().is_new


def values(name: str) -> list[str]:
    """Return all that the reader chose for the query parameter `name`."""
    return _view().chosen.get(name, [])


def value(name: str) -> str:
    """Return what the reader chose for the query parameter `name`, or an empty string."""
    return next(iter(values(name)), "")


def show(name: str, *shown: str, stays: bool | None = None) -> None:
    """Record the values that the page shows for `name`, so that `write` puts them in the address.

    If `stays` is True they count as the reader's choice from now on. If it is False that choice is
    forgotten, and if it is None the choice is left as it is.
    """
    view = _view()
    view.shown[name] = [*filter(None, shown)]
    if stays is not None:
        view.chosen[name] = view.shown[name] if stays else []


def choose(clears: Sequence[str] = (), **chosen: str | Sequence[str]) -> None:
    """Record the reader's choices from a widget's callback, for the next run of the script.

    `clears` names the choices that depend on these, which are forgotten.
    """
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
    """Return the arguments with which a widget shows `current` and writes a change to the address.

    `as_text` turns the widget's value into that of the query parameter `name`, and `clears` is as
    in `choose`. `widget` tells apart two widgets for one parameter.
    """
    key = f"{widget} {name}"
    if st.session_state.get(key) != current:
        st.session_state[key] = current
    return {
        "key": key,
        "on_change": lambda: choose(clears, **{name: as_text(st.session_state[key])}),
    }


def link(place: Any, page: str, label: str, **chosen: str) -> None:
    """Draw a link to `page` in the container `place`, with the shared choices and `chosen`."""
    view = _view()
    shared = {name: view.shown[name] for name in _SHARED if view.shown.get(name)}
    place.page_link(
        view.pages[page], label=label, icon=":material/arrow_forward:", query_params=shared | chosen
    )
