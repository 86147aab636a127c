"""The boxes that choose a model, a plan or a size. The address holds each choice."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import streamlit as st

from compile_budget.log import Row
from compile_budget.log.folders import EXAMPLE
from compile_budget.log.plans import graph_plans, model_of, newest_first
from compile_budget.log.reader import Log, files_of
from compile_budget.units import parse_bytes

from . import address, widgets
from .names import shortened
from .plan_labels import plan_labels
from .tables import labelled

# The select box would cut off the end of a longer name.
_MOST_MODEL_CHARACTERS = 30
# These choices are forgotten when another plan, or another model, is picked.
_OF_A_PLAN = ("node", "tensor", "move", "cell", "op", "capacity")
_OF_A_MODEL = ("run", "step", "plan", "other", *_OF_A_PLAN)


def pick(
    place: Any,
    title: str,
    name: str,
    options: Sequence[tuple[str, str]],
    default: int = 0,
    clears: Sequence[str] = (),
    stays: bool | None = True,
) -> int:
    """Draw a select box for the query parameter `name`, and return the chosen option's index.

    `options` are pairs of a label and an id, the newest first. `clears` is as in `address.choose`,
    and `stays` as in `address.show`.
    """
    ids = labelled(options)
    known, wanted = [*ids.values()], address.value(name)
    index = known.index(wanted) if wanted in known else default
    place.selectbox(
        title, ids, **address.bound(name, [*ids][index], lambda x: ids.get(x, wanted), clears)
    )
    if wanted and wanted not in known:
        st.warning(f"The address names a {name} that is not here, so this is another.")
    address.show(name, known[index], stays=stays)
    return index


def pick_model(
    place: Any, log: Log, stays: bool | None = True, preferred: Sequence[str] = ()
) -> str | None:
    """Draw the box of models, and return the chosen one, or None if the log has no runs.

    Every page offers all models, so that none changes the model for lack of something. Until one is
    chosen it is that of the address's plan, the first of the `preferred`, or else the newest.
    """
    rows = (row for table in ("graphs", "measurements", "device_steps") for row in log.rows(table))
    if not (models := [*dict.fromkeys(map(model_of, newest_first(rows)))]):
        widgets.show_how_to_fill(log, "This log has no runs yet.")
        return None
    short = shortened(models, _MOST_MODEL_CHARACTERS)
    options = [(short[model], model) for model in models]
    wanted = address.value("plan")
    its = (models.index(model_of(x)) for x in log.rows("graphs") if x["graph_id"] == wanted)
    default = next(its, next((models.index(x) for x in preferred if x in models), 0))
    model = models[pick(place, "Model", "model", options, default, _OF_A_MODEL, stays)]
    if short[model] != model:
        st.text(model)
    return model


def plans_of(log: Log, model: str) -> list[Row]:
    plans = graph_plans(log.rows("graphs"), log.rows("steps"))
    return [plan for plan in plans if model_of(plan) == model]


def pick_among(place: Any, title: str, name: str, plans: Sequence[Row], default: int = 0) -> Row:
    """Draw a box of `plans` for the query parameter `name`, and return the chosen plan."""
    options = [*zip(plan_labels(plans), (plan["graph_id"] for plan in plans), strict=True)]
    return plans[pick(place, title, name, options, default, _OF_A_PLAN * (name == "plan"))]


def pick_plan(log: Log, title: str = "Plan") -> tuple[Row, list[Row]] | None:
    """Draw the boxes for a model and a plan, and return that plan and all of the model's plans.

    It returns None if there is no plan. The default is the newest run's plan by `peak`, the solver
    that suits most users.
    """
    left, right = st.columns([2, 5])
    if (model := pick_model(left, log, preferred=_showcase(log))) is None:
        return None
    if not (plans := plans_of(log, model)):
        widgets.show_how_to_fill(log, "This model has no plans yet.")
        return None
    is_preferred = [x["solver"] == "peak" and x["run_id"] == plans[0]["run_id"] for x in plans]
    default = is_preferred.index(True) if any(is_preferred) else 0
    return pick_among(right, title, "plan", plans, default), plans


def _showcase(log: Log) -> list[str]:
    """Return the example's compared models, the largest first, unless the reader has own plans.

    Which of the example's runs is the newest means nothing to its reader.
    """
    if any(files_of(folder, "graphs") for folder in log.folders if folder != EXAMPLE):
        return []
    rows = sorted(log.rows("measurements"), key=lambda row: -(row["peak_bytes"] or 0))
    return [row["model"] for row in rows]


def ask_number(place: Any, title: str, name: str, default: int, most: int) -> int:
    """Draw a text box, and return the whole number in it from 1 to `most`, or else `default`."""
    text = address.value(name)
    place.text_input(title, placeholder=f"{default:,}", **address.bound(name, text))
    address.show(name, text)
    digits = re.sub(r"[,_\s]", "", text)
    if re.fullmatch(r"[0-9]{1,9}", digits) and 1 <= int(digits) <= most:
        return int(digits)
    if digits:
        st.error(f"That {name} is not a whole number from 1 to {most:,}, so it is not applied.")
    return default


def ask_size(
    place: Any, title: str, name: str, least: int = 1, unit: str = "", **options: Any
) -> int | None:
    """Draw a text box, and return the size in it as bytes, or None unless it is `least` or more.

    A bare number is in `unit`, or else in bytes. `options` go to `st.text_input`.
    """
    text = address.value(name)
    place.text_input(title, **address.bound(name, text), **options)
    address.show(name, text)
    size = parse_bytes(text + unit if re.fullmatch(r"[\d.\s]+", text) else text)
    if size is not None and size >= least:
        return size
    if text.strip():
        st.error(f"That {name} is not a size, so it is not applied. Write it like 6GiB or 512 MB.")
    return None
