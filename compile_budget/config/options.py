"""Define the backend's options and their defaults, and validate their values."""

from __future__ import annotations

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compile_budget.config import host
from compile_budget.errors import UsageError
from compile_budget.units import parse_bytes

DEFAULT_BUDGET = 0.5  # Without a limit, aim halfway between the least memory and the most speed.
DEFAULT_LOG_DIR = "compile_budget_logs"
COMPILERS = ("inductor", "eager")
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# It also stands for "no limit". It exceeds any device, yet a few of it add up within an int64.
LARGEST_LIMIT = 1 << 60
# A smaller size is refused, as a number such as 24 or 0.9 was surely meant as GiB or as a share.
# `peak_memory` applies this only to floats.
_MIN_PLAUSIBLE_BYTES = 1024
LIMITS = ("activation_memory_budget", "peak_memory", "device_memory")
AUTO = "auto"
PEAK = "peak"
TORCH_PREFIX = "torch:"
HIRSCHBERG = "dp_knapsack_sliding_hirschberg"
OWN_KNAPSACKS = ("greedy", "dp", HIRSCHBERG, "ilp")
_TORCH_KNAPSACKS = tuple(TORCH_PREFIX + name for name in ("greedy", "dp", HIRSCHBERG, "ilp"))
KNAPSACKS = (*OWN_KNAPSACKS, *_TORCH_KNAPSACKS)
SOLVERS = (PEAK, *KNAPSACKS)
_ALIASES = {"hirschberg": HIRSCHBERG, "torch:hirschberg": TORCH_PREFIX + HIRSCHBERG}


def canonical_solver(name: object, choices: Sequence[str] = SOLVERS) -> str:
    """Return a solver's full name, or raise `UsageError` if it is not among `choices`."""
    if isinstance(name, str) and _ALIASES.get(name, name) in choices:
        return _ALIASES.get(name, name)
    raise UsageError(
        f"Unknown solver {name!r}. Choose from: {', '.join(choices)}. "
        f"'hirschberg' is short for {HIRSCHBERG}."
    )


@dataclass(frozen=True)
class Options:
    """The validated options of a compile, as docs/options.md describes them.

    Exactly one of the fields named in `LIMITS` is set.
    """

    activation_memory_budget: float | None = None
    peak_memory: int | None = None
    solver: str = PEAK
    compiler: str = "inductor"
    mode: str | None = None
    save: tuple[str, ...] = ()
    recompute: tuple[str, ...] = ()
    on_miss: str = "warn"
    name: str | None = None
    log_dir: Path | None = None
    inductor: Mapping[str, Any] = field(default_factory=dict)
    host_memory: int = 0
    lazy_outputs: bool = False
    device_memory: int | str | None = None  # bytes, a share such as "90%", or `AUTO`

    def __post_init__(self) -> None:
        if self.compiler == "eager" and (self.inductor or self.mode not in (None, "default")):
            raise UsageError(
                f"compiler='eager' does not run Inductor, so {', '.join(self.inductor) or 'mode'} "
                "would have no effect. Remove it, or use compiler='inductor'."
            )
        if self.host_memory and self.solver != PEAK:
            raise UsageError(
                f"The solver {self.solver!r} only saves or recomputes, so host_memory would have "
                "no effect. Remove it, or use solver='peak'."
            )

    @property
    def code(self) -> str:
        """Return a key that is equal for options under which equal graphs compile to equal code."""
        return repr((self.compiler, self.mode, sorted(self.inductor.items())))

    def limited_to(self, peak_memory: int) -> Options:
        """Return a copy whose only limit is this `peak_memory`."""
        return replace(
            self, activation_memory_budget=None, peak_memory=peak_memory, device_memory=None
        )

    @property
    def is_unbudgeted(self) -> bool:
        """Return whether the options ask for as much memory as plain `torch.compile` uses."""
        return self.activation_memory_budget == 1


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _check_budget(key: str, value: Any) -> float:
    if _is_number(value) and 0 <= value <= 1:
        return float(value)
    raise UsageError(
        f"{key} must be a number from 0 (least memory) to 1 (plain torch.compile), got {value!r}. "
        "For a size in bytes use peak_memory."
    )


def _check_peak_memory(key: str, value: Any) -> int:
    size: Any = None
    if isinstance(value, str):
        is_a_share = re.fullmatch(r"\s*\d{0,3}\.\d*\s*", value)
        size = None if is_a_share else parse_bytes(value)
    elif _is_number(value):
        least = 1 if isinstance(value, numbers.Integral) else _MIN_PLAUSIBLE_BYTES
        size = math.floor(value) if least <= value <= LARGEST_LIMIT else None
    if size is None or not 1 <= size <= LARGEST_LIMIT:
        raise UsageError(
            f"{key} must be a whole number of bytes from 1 to 2**60, or text such as '6GiB', "
            f"'6 GB' or '512M', got {value!r}. For a share, use activation_memory_budget."
        )
    return int(size)


def _check_host_memory(key: str, value: Any) -> int:
    if isinstance(value, str) and value.strip().lower() == AUTO:
        return host.bytes_to_pin()
    size: Any = parse_bytes(value) if isinstance(value, str) else value
    if _is_number(size) and (size == 0 or _MIN_PLAUSIBLE_BYTES <= size <= LARGEST_LIMIT):
        return int(size)
    raise UsageError(
        f"{key} must be 'auto', 0, or a size from 1KiB to 2**60 bytes such as '64GiB', "
        f"got {value!r}."
    )


def _check_device_memory(key: str, value: Any) -> int | str:
    text = value.strip().lower() if isinstance(value, str) else ""
    share = re.fullmatch(r"(\d+\.?\d*)\s*%", text, re.ASCII)
    if text == AUTO or (share and 0 < float(share[1]) <= 100):
        return text
    size: Any = parse_bytes(text) if text else value
    if _is_number(size) and _MIN_PLAUSIBLE_BYTES <= size <= LARGEST_LIMIT:
        return int(size)
    raise UsageError(
        f"{key} must be 'auto', a share of the device such as '90%', or a size from 1KiB to 2**60 "
        f"bytes such as '24GiB', got {value!r}."
    )


def _check_bool(key: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise UsageError(f"{key} must be True or False, got {value!r}.")


def _one_of(*choices: str) -> Callable[[str, Any], str]:
    def check(key: str, value: Any) -> str:
        if isinstance(value, str) and value in choices:
            return value
        raise UsageError(f"Unknown {key} {value!r}. Choose from: {', '.join(choices)}.")

    return check


def _check_patterns(key: str, value: Any) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else value
    if isinstance(patterns, (list, tuple, set, frozenset)) and all(
        isinstance(pattern, str) and pattern for pattern in patterns
    ):
        return tuple(sorted(patterns))
    raise UsageError(
        f"{key} must be a module-name pattern such as '*.mlp', or a list of them, got {value!r}."
    )


def _check_name(key: str, value: Any) -> str:
    if isinstance(value, str) and value:
        return value
    raise UsageError(f"{key} must be non-empty text, got {value!r}.")


def _check_folder(key: str, value: Any) -> Path | None:
    """Return an absolute path, or None for "none": neither a variable nor TOML can hold None."""
    if isinstance(value, str) and value.lower() == "none":
        return None
    if isinstance(value, (str, os.PathLike)) and str(value):
        return Path(os.path.expanduser(value)).absolute()
    raise UsageError(f"{key} must be a folder's path, or None for no log, got {value!r}.")


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "activation_memory_budget": _check_budget,
    "peak_memory": _check_peak_memory,
    "device_memory": _check_device_memory,
    "host_memory": _check_host_memory,
    "lazy_outputs": _check_bool,
    "solver": lambda _, value: canonical_solver(value),
    "compiler": _one_of(*COMPILERS),
    "mode": _one_of(*MODES),
    "save": _check_patterns,
    "recompute": _check_patterns,
    "on_miss": _one_of("warn", "error"),
    "name": _check_name,
    "log_dir": _check_folder,
}
NAMES = tuple(_CHECKS)
_NEVER_NONE = ("solver", "compiler", "on_miss", "host_memory", "lazy_outputs")


def checked(name: str, value: Any) -> Any:
    """Validate one option's value, and return it in the form that `Options` holds."""
    return None if value is None and name not in _NEVER_NONE else _CHECKS[name](name, value)


def number_or_text(text: str) -> float | str:
    """Return the text as a float if it is one, and otherwise unchanged."""
    try:
        return float(text)
    except ValueError:
        return text  # The option's own check names what is valid.


def resolve(
    given: Mapping[str, Any],
    inductor_keys: Collection[str] = (),
    torch_budget: float = 1.0,
) -> Options:
    """Validate the given options, fill in the defaults, and return them as `Options`.

    Keys among `inductor_keys` pass through to Inductor. `torch_budget` is PyTorch's own
    `activation_memory_budget`, which applies if the user has changed it and gives no limit.
    """
    settings: dict[str, Any] = {}
    inductor: dict[str, Any] = {}
    for key, value in given.items():
        if key in _CHECKS:
            if value is not None or key in _NEVER_NONE:
                settings[key] = _CHECKS[key](key, value)
        elif str(key).replace("-", "_") in inductor_keys:
            inductor[key.replace("-", "_")] = value
        else:
            raise UsageError(_unknown_key_message(str(key), inductor_keys))

    if clash := clashing_limits(settings):
        raise UsageError(f"{' and '.join(clash)} exclude each other. Give one.")
    if not any(key in settings for key in LIMITS):
        budget = DEFAULT_BUDGET if torch_budget == 1 else torch_budget
        settings["activation_memory_budget"] = _check_budget(
            "PyTorch's activation_memory_budget", budget
        )
    if "log_dir" not in given:
        settings["log_dir"] = Path(DEFAULT_LOG_DIR).absolute()
    return Options(**defaults_under(settings) | settings, inductor=inductor)


def clashing_limits(names: Collection[str]) -> list[str]:
    """Return the limit options among `names` if there are several, and otherwise an empty list."""
    limits = [name for name in LIMITS if name in names]
    return limits if len(limits) > 1 else []


def defaults_under(limit: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that depend on which kind of limit these options set."""
    is_whole_device = limit.get("device_memory") is not None
    return {"lazy_outputs": is_whole_device, "on_miss": "error" if is_whole_device else "warn"}


def nearest_name(key: str, names: Collection[str], others: Collection[str] = ()) -> str | None:
    """Return the name that a mistyped key most likely means, preferring `names` to `others`."""
    nearest = (
        difflib.get_close_matches(key.lower(), names, n=1)
        or [name for name in names if key in name]
        or difflib.get_close_matches(key, others, n=1)
    )
    return nearest[0] if nearest else None


def nearest_hint(key: str, names: Collection[str], others: Collection[str] = ()) -> str:
    """Return " Did you mean ...?" for an error message, or "" if no name is close."""
    nearest = nearest_name(key, names, others)
    return f" Did you mean {nearest!r}?" if nearest else ""


def _unknown_key_message(key: str, inductor_keys: Collection[str]) -> str:
    hint = nearest_hint(key, NAMES, inductor_keys)
    others = ", and Inductor's own" if inductor_keys else ""
    return f"Unknown option {key!r}.{hint} Valid options: {', '.join(NAMES)}{others}."
