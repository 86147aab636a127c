"""Hold random models to eager's gradients, to their limit and to plain compile's peak.

For a longer search than the tests':

    PYTHONPATH=. python tests/random_search.py COMPILER FIRST_SEED LAST_SEED [STEPS [MODELS]]

STEPS is the most that a model has, and MODELS how many share one compile.
COMPILER is `eager`, `inductor`, or `shared_kernels` for Inductor with every run shared.
Run it through `tests/nullcuda/run.py` for CUDA, where the null driver has memory but no values.
"""

import copy
import gc
import logging
import os
import random
import sys
import traceback
from contextlib import nullcontext
from logging.handlers import BufferingHandler
from unittest import mock

import torch
from random_models import STEPS, WIDTH, RandomModel
from support import FALLBACK, budgeted, every_run_shared, every_stage, peak_of, spoiling_hooks
from torch import nn

from benchmarks.kernels import build_on_first_call
from compile_budget.config.options import SOLVERS
from compile_budget.state import state


class Models(nn.ModuleList):
    def forward(self, x):
        return sum(model(x) for model in self)


def step(model, forward, batches):
    """Several calls before one backward."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in batches]
    model.zero_grad()
    torch.manual_seed(1)
    found = {}

    def run():
        loss = forward(inputs[0])
        for x in inputs[1:]:
            loss = loss + forward(x)
        loss.backward()
        found["loss"] = loss.detach()

    return run, lambda: {
        **found,
        **{name: p.grad for name, p in model.named_parameters()},
        **dict(model.named_buffers()),
        **{f"input {i}": x.grad for i, x in enumerate(inputs)},
    }


def assert_same(model, forward, twin, batches):
    (ours, given), (theirs, wanted) = step(model, forward, batches), step(twin, twin, batches)
    torch.manual_seed(1)
    ours()
    if "NULL_CUDA" not in os.environ:
        torch.manual_seed(1)
        theirs()
        torch.testing.assert_close(given(), wanted(), rtol=1e-6, atol=1e-6)


def assert_same_when_handed_over(model, forward, twin, x):
    """Two micro-batches, and then hooks that spoil what they are given."""
    found = []
    for each, run in ((model, forward), (twin, twin)):
        each.zero_grad()
        torch.manual_seed(1)
        for batch in (x, x.detach().cos().requires_grad_(x.requires_grad)):
            run(batch).backward()
        found.append([p.grad for p in each.parameters()])
        each.zero_grad()
        with spoiling_hooks(each) if each is model else nullcontext({}) as gradients:
            run(x).backward()
        left = {name: p.grad for name, p in each.named_parameters() if p.grad is not None}
        found[-1].append(gradients | left)
    if "NULL_CUDA" not in os.environ:
        torch.testing.assert_close(*found, rtol=1e-6, atol=1e-6)


def peak(model, forward, x):
    return peak_of(step(model, forward, [x])[0], x.device.type)


def check(seed, compiler, device="cpu", most_steps=16, count=1):
    """`count` models share one compile."""
    if compiler == "shared_kernels":  # A graph with a convolution has none.
        with every_run_shared(), mock.patch.dict(STEPS, convolution=STEPS["linear"]):
            return check(seed, "inductor", device, most_steps, count)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = Models(RandomModel(seed * count + i, most_steps) for i in range(count))
    model = model.to(device, torch.float64)
    twin, needs_gradient = copy.deepcopy(model), rng.random() < 0.5

    def batch(size=16):
        shape = size, WIDTH, WIDTH
        return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=needs_gradient)

    options = {"solver": rng.choice([*SOLVERS, *["peak"] * 12]), "log_dir": None}
    # Eager's activations take about this much for each step of a model.
    size = sum(len(each.program) + 12 for each in model) * batch().nbytes
    limits = [{"peak_memory": 1}, *({"peak_memory": int(size * rng.uniform(0.3, 2))},) * 3]
    options |= rng.choice([*({"budget": share} for share in (0, 0, 0.2, 0.6, 1)), *limits])
    options |= {"fallback_random": True} if compiler == "inductor" else {}
    training_setup = rng.choice(
        [*["once"] * 6, "several calls", "several calls", "changing shapes"]
    )
    is_dynamic = training_setup == "changing shapes"
    said = BufferingHandler(sys.maxsize)
    logging.getLogger("compile_budget").addHandler(said)
    try:
        # Dynamo itself fails on a dynamic float that two checkpointed regions read.
        with (
            torch._dynamo.config.patch(specialize_float=True),
            every_stage() if seed % 2 == 0 else nullcontext(),
        ):
            forward = budgeted(model, compiler=compiler, **options)
            x = batch(18 if is_dynamic else 16)
            if is_dynamic:
                torch._dynamo.maybe_mark_dynamic(x, 0)
                for first_call in (forward, twin):
                    torch.manual_seed(1)
                    first_call(x)
            assert_same(
                model, forward, twin, [x, batch()] if training_setup == "several calls" else [x]
            )
            if is_dynamic:
                assert_same(model, forward, twin, [batch(rng.randint(10, 17))])
            assert_same_when_handed_over(model, forward, twin, x)
            ours = peak(model, forward, x)
            messages = [record.getMessage() for record in said.buffer]
            assert not any(map(FALLBACK.search, messages)), messages
            if not any("cannot be met" in message for message in messages):
                assert ours <= options.get("peak_memory", ours), (ours, messages)
            has_rules = any(name == "checkpoint" for each in model for name, *_ in each.program)
            if (
                options["solver"] == "peak"
                and training_setup == "once"
                and not has_rules
                and seed % 3 == 0
            ):
                extra = {"options": {"fallback_random": True}} if compiler == "inductor" else {}
                plain = torch.compile(
                    model, backend=compiler.replace("eager", "aot_eager"), **extra
                )
                peak(model, plain, x)
                assert ours <= (theirs := peak(model, plain, x)) + safeguards(model, x), (
                    ours,
                    theirs,
                )
    except BaseException as error:
        programs = [([name for name, *_ in each.program], each.loss) for each in model]
        raise AssertionError(f"seed {seed}, {training_setup}, {options}: {programs}") from error
    finally:
        logging.getLogger("compile_budget").removeHandler(said)


def safeguards(model, x):
    """Copies of the buffers that a forward overwrites, for lack of which plain compile is wrong."""
    updated = sum(name in ("buffer", "batch norm") for each in model for name, *_ in each.program)
    return updated * 3 * max(WIDTH * x.element_size(), 512 * x.is_cuda)


def main(compiler, first, last, most_steps=16, count=1):
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    build_on_first_call(by_graph=True)
    gc.freeze()  # Each compile collects, and would walk all of torch.
    device, failures = "cuda" if torch.cuda.is_available() else "cpu", 0
    for seed in range(int(first), int(last)):
        state.reset()
        try:
            check(seed, compiler, device, int(most_steps), int(count))
            print(f"passed {seed}", flush=True)
        except AssertionError:
            failures += 1
            print(f"FAILED {seed}\n{traceback.format_exc()}", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
