"""Small models, and ways to run and measure them that do not go through the product."""

import copy
import gc
import io
import logging
import os
import re
import subprocess
import sys
import weakref
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from itertools import accumulate, product
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from compile_budget import cli
from compile_budget.codegen import shared_kernels
from compile_budget.device.census import census
from compile_budget.verify import count, verdict

ROOT = Path(__file__).parent.parent
CLI = [sys.executable, "-c", "from compile_budget.cli import main; main()"]
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
FALLBACK = re.compile("failed on this graph|tiling failed|could not be counted|Not using PyT")
COMPILERS = ["eager", "inductor"]
# `make test THOROUGH=1` runs every combination. Otherwise a fixed share of them keeps CI short.
THOROUGH = bool(os.environ.get("THOROUGH"))
only_if_thorough = pytest.mark.skipif(not THOROUGH, reason="needs THOROUGH=1")


def some_of(cases, offset, count=1):
    """Successive offsets take different cases, so that all are covered between them."""
    return cases if THOROUGH else [cases[(offset + step) % len(cases)] for step in range(count)]


def in_turn(name, cases):
    """Each case with static or dynamic shapes, and with one compiler's graphs or the other's."""
    ways = [*product([False, True], ["eager", "decomposed"])]
    chosen = [(case, *way) for offset, case in enumerate(cases) for way in some_of(ways, offset)]
    return pytest.mark.parametrize((name, "dynamic", "op_by_op"), chosen, indirect=["op_by_op"])


def budgeted(model, budget=None, compiler="eager", dynamic=None, **options):
    if budget is not None:
        options["activation_memory_budget"] = budget
    options["compiler"] = compiler
    return torch.compile(model, backend="budgeted", dynamic=dynamic, options=options)


def table(name, log_dir="compile_budget_logs"):
    return pd.read_parquet(Path(log_dir, name))


def last_graph():
    return table("graphs").sort_values("created").iloc[-1]


def last_decisions():
    decisions = table("decisions")
    return decisions[decisions["graph_id"] == last_graph()["graph_id"]]


def last_stages():
    """How many the plan has, or why it has one."""
    rows = table("rewrites").set_index(["graph_id", "rewrite"])
    row = rows.loc[last_graph()["graph_id"], "backward in stages"]
    return row["places"] or row["reason"]


def reasons_for_leaving_whole():
    is_logged = Path("compile_budget_logs/left_whole").exists()
    return table("left_whole")["reason"].tolist() if is_logged else []


def warnings_in(caplog):
    ours = (record for record in caplog.records if record.name.startswith("compile_budget"))
    return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


def run(command, timeout=500, **environment):
    paths = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout)


def command(*arguments):
    """The command line, run in this process to spare an import of torch: its status and output."""
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["compile-budget", *arguments]),
        redirect_stdout(output),
        redirect_stderr(output),
        pytest.raises(SystemExit) as exit_,
    ):
        cli.main()
    return exit_.value.code, output.getvalue()


def run_python(source, **environment):
    result = run([sys.executable, "-c", source], **environment)
    assert result.returncode == 0, result.stderr
    return result


def results(model, forward, *inputs):
    """The loss, all gradients and all buffers after one seeded step."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    model.zero_grad()
    torch.manual_seed(1)
    loss = forward(*inputs)
    loss.backward()
    return {
        "loss": loss.detach(),
        **{name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None},
        **{name: buffer.clone() for name, buffer in model.named_buffers()},
        **{f"input {i}": x.grad if x.requires_grad else x for i, x in enumerate(inputs)},
    }


def assert_matches_eager(model, inputs, tolerance=1e-4, **options):
    twin = copy.deepcopy(model)
    wanted = results(twin, twin, *inputs)
    given = results(model, budgeted(model, **options), *inputs)
    torch.testing.assert_close(given, wanted, rtol=tolerance, atol=tolerance)


@contextmanager
def every_stage():
    """Graphs that are compiled inside pause wherever they can, in each call."""
    counted = count.count_of

    def count_of(choice, halves, gradient_map, allowance):
        found = counted(choice, halves, gradient_map, allowance)
        if gradient_map is None:
            return found
        pauses = count.dry_step(choice.translation, choice.plan.graph, gradient_map, *halves).pauses
        groups = tuple(tuple(pause.bytes) for pause in pauses[:-1])
        return found._replace(stages=found.stages._replace(planned=groups))

    with (
        mock.patch("compile_budget.verify.verdict.count_of", count_of),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@contextmanager
def every_run_shared(may_give_way=False):
    """Each fused run that can be a shared kernel is one, however rare or small."""
    worth = verdict._PEAK_RATIO_FOR_UNSHARED_KERNELS if may_give_way else float("inf")
    with (
        mock.patch.object(verdict, "_PEAK_RATIO_FOR_UNSHARED_KERNELS", worth),
        mock.patch.multiple(shared_kernels, FEWEST_CALLS=1, FEWEST_SPARED_OPS=0),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@contextmanager
def spoiling_hooks(model):
    """Yields the gradients. Whatever reads one or its weight after the hook gets NaN."""
    found, weights = {}, {name: p.detach().clone() for name, p in model.named_parameters()}

    def spoil(name, parameter):
        if parameter.grad is not None:
            assert name not in found
            found[name] = parameter.grad.clone()
            parameter.grad.fill_(torch.nan)
            parameter.detach().fill_(torch.nan)
            parameter.grad = None

    with ExitStack() as stack:
        for name, p in model.named_parameters():
            if p.requires_grad:
                stack.enter_context(p.register_post_accumulate_grad_hook(partial(spoil, name)))
        yield found
    for name, p in model.named_parameters():
        p.detach().copy_(weights[name])


def peak_of(step, device="cpu"):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - start
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


_frozen = []  # The collector no longer lists these.
_strays = WeakIdKeyDictionary()


def alive_tensors():
    """From the garbage collector, and so not by the product's own census."""
    gc.collect()
    frozen = (x for reference in _frozen if (x := reference()) is not None)
    return [*frozen, *(x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter))]


def freeze_what_stays():
    """Compiles and measurements collect often, and would walk all that is imported each time."""
    if len(gc.get_objects()) > 150_000:
        _frozen[:] = map(weakref.ref, alive_tensors())
        gc.freeze()


def drop_optimizers_in_hooks():
    """torch never collects one that runs in a parameter's hook, and it would take up room."""
    for parameter in alive_tensors():
        (parameter._post_accumulate_grad_hooks or {}).clear()


def leave_out_strays():
    """Before a test. What earlier ones have left in libraries is no part of its script."""
    alive, reached = alive_tensors(), {*map(id, census())}
    _strays.clear()
    _strays.update(WeakIdKeyDictionary({x: None for x in alive if id(x) not in reached}))


def alive_bytes():
    """Of all CPU tensors that Python holds."""
    tensors = [x for x in alive_tensors() if x not in _strays]
    tensors += [x.grad for x in tensors if x.is_leaf and type(x.grad) is torch.Tensor]
    dense = (x for x in tensors if x.is_cpu and x.layout is torch.strided)
    real = (x for x in dense if torch._C._has_storage(x) and not torch._is_functional_tensor(x))
    return sum({x.untyped_storage()._cdata: x.untyped_storage().nbytes() for x in real}.values())


def measured_peak(model, forward, *inputs, is_first_call=False):
    """Of the second step, unless the first is asked for, which includes the compile."""
    if not is_first_call:
        model.zero_grad()
        forward(*inputs).backward()
    model.zero_grad()
    peak = peak_of(lambda: forward(*inputs).backward(), inputs[0].device.type)
    model.zero_grad()
    return peak


def held_by_autograd(model, forward, *inputs):
    forward(*inputs).backward()
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = forward(*inputs)
    for tensor in (*model.parameters(), *model.buffers(), *inputs):
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    loss.backward()
    return sum(storages.values())


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(dropout)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self, layers=3, width=32, dropout=0.0):
        super().__init__()
        self.width = width
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(layers)))

    def forward(self, x):
        return self.blocks(x).square().mean()

    def batch(self, size=8, length=64):
        return torch.randn(size, length, self.width)


class SkipNet(nn.Module):
    """Convolutions and batch norm, with a skip connection across all of them."""

    def __init__(self, channels=16):
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.body = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.SiLU()
                )
                for _ in range(4)
            )
        )
        self.head = nn.Conv2d(2 * channels, 2, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.cat([x, self.body(x)], dim=1)).square().mean()

    def batch(self, size=4, side=32):
        return torch.randn(size, 3, side, side)


def mlp_workload(batch_size=256):
    layers = (nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)) for _ in range(4))
    return nn.Sequential(*layers), torch.randn(batch_size, 32)
