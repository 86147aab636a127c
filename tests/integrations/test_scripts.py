"""A script that trains in eager trains the same under the one line."""

import copy
import gc
import logging
import sys
import threading

import pytest
import torch
from integrations import random_scripts
from step.test_device_memory import (  # noqa: F401
    KIB,
    MIB,
    Net,
    Whole,
    calls,
    graphs,
    limited,
    no_earlier_optimizers,
    steps,
    total_of,
    train,
)
from support import THOROUGH, alive_bytes, peak_of, run_python, warnings_in
from torch import nn
from torch.nn import functional

from compile_budget.errors import UsageError
from compile_budget.runtime import watched
from compile_budget.units import format_bytes

pytestmark = pytest.mark.slow

INDUCTOR_SEED = 3
CLASSES, ROWS = 1024, 2048
LOGITS = 4 * CLASSES * ROWS


@pytest.mark.parametrize("seed", range(200 if THOROUGH else 14))
def test_a_generated_script(seed):
    random_scripts.compare(seed)


def test_a_generated_script_under_inductor():
    assert random_scripts.compare(INDUCTOR_SEED, "inductor") is None
    assert torch._dynamo.utils.counters["inductor"]


class Language(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, 32), nn.Linear(32, CLASSES)
        self.blocks = nn.Sequential(*Net(layers, 32).blocks)

    def forward(self, x):
        logits = self.head(self.blocks(self.embedding(x)))
        return functional.cross_entropy(logits, x), logits


TOKENS = torch.arange(ROWS) % CLASSES
with_and_without_blocks = pytest.mark.parametrize("layers", [0, 2])


@with_and_without_blocks
def test_accuracy_now_and_then_stays_within_the_limit(layers, limited, caplog):  # noqa: F811
    def step(reads):
        loss, logits = model(TOKENS)
        found = logits.argmax(-1) if reads else None
        loss.backward()
        return found

    model = Language(layers)
    wanted, limit = step(True), limited(LOGITS * 3 // 4)
    for _ in range(3):
        step(False)
    assert torch.equal(step(True), wanted)
    assert alive_bytes() + peak_of(lambda: step(True)) <= limit
    assert not warnings_in(caplog)
    with pytest.raises(torch.OutOfMemoryError, match="reads its logits whole"):
        model(TOKENS)[1].numpy(force=True)


@with_and_without_blocks
def test_with_room_the_logits_are_an_ordinary_tensor(layers, limited):  # noqa: F811
    limited(100 * LOGITS)
    assert type(Language(layers)(TOKENS)[1]) is torch.Tensor


@pytest.mark.parametrize(
    ("rows", "room", "is_frozen", "is_held", "kept"),
    [
        (ROWS, 2 * LOGITS, True, True, "nothing"),
        (ROWS, 2 * LOGITS, False, False, "nothing"),
        (ROWS, 2 * LOGITS, False, True, "weights"),
        (ROWS // 8, LOGITS // 8, False, True, "elsewhere"),
    ],
)
def test_what_outlasts_an_update(rows, room, is_frozen, is_held, kept, limited):  # noqa: F811
    model, tokens = Language(0), TOKENS[:rows]
    model.head.requires_grad_(not is_frozen)
    optimizer, wanted = torch.optim.SGD(model.parameters(), 1.0), model(tokens)[1].argmax(-1)
    limit, address = limited(room), model.head.weight.data_ptr()
    loss, logits = model(tokens)
    logits = logits if is_held else None
    loss.backward()
    optimizer.step()
    copies = [x for x in watched.kept_on(tokens.device) if x.key[2] == model.head.weight.shape]
    assert len(copies) == (kept == "weights")
    assert alive_bytes() <= limit
    assert not is_held or torch.equal(logits.argmax(-1), wanted)
    assert is_frozen or model.head.weight.data_ptr() == address


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8)
        self.used, self.unused = nn.Linear(8, 1), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.down(self.act(self.up(x)).sin().sin())
        return self.used(hidden.tanh()), self.unused(hidden), hidden


def penalty(model, x):
    loss = model(x)[0].sum()
    (loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()).backward()


def hooked(model, x):
    first, _, hidden = model(x)
    hidden.retain_grad()
    hidden.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    (first.sum() + hidden.square().sum()).backward()
    return hidden.grad


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("script", [penalty, hooked])
def test_a_plan_serves_autograd_as_eager_does(script, compiler, limited, caplog):  # noqa: F811
    def results():
        torch.manual_seed(0)
        model, x, found = TwoHeads(), torch.randn(2048, 8, requires_grad=True), []
        for use in (lambda *_: model(x)[0].sum().backward(), script):
            model.zero_grad()
            found.append([use(model, x), *(each.grad for each in model.parameters())])
        return found

    wanted = results()
    assert wanted[0][-1] is None
    limited(4 * MIB, compiler=compiler, on_miss="warn")
    torch.testing.assert_close(results(), wanted, rtol=1e-4, atol=1e-3)
    assert calls()["row"].str.startswith("plan").all()


def test_a_gradient_that_a_plan_hides_is_an_error(limited):  # noqa: F811
    limited(6 * MIB)
    first, _, hidden = TwoHeads()(torch.randn(2048, 8))
    with pytest.raises(UsageError, match="gradient of this activation cannot be taken"):
        torch.autograd.grad(first.sum() + hidden.sum(), hidden)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.steps = nn.Linear(4, 4), 0

    def forward(self, x):
        self.steps += 1
        return self.up(x)


@pytest.mark.parametrize("make", [Counting, lambda: nn.Sequential(Counting(), Counting())])
def test_a_counter_takes_few_traces_and_is_named(make, limited, caplog):  # noqa: F811
    caplog.set_level(logging.INFO, "compile_budget")
    model, counts = make(), torch._dynamo.utils.counters["stats"]
    limited(64 * MIB)
    before = counts["unique_graphs"]
    for _ in range(14):
        model(torch.ones(4)).sum().backward()
    assert counts["unique_graphs"] - before <= 8
    assert caplog.text.count("keeps changing: self.steps") == 1


@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("make", "broken"),
    [
        (Net, "compile_budget.step.compiling.compile_until_it_fits"),
        (Whole, "compile_budget.backend.capture_of"),
    ],
)
def test_a_compiler_that_fails_does_not_stop_the_script(make, broken, limited, monkeypatch, caplog):  # noqa: F811
    model = make()
    wanted = train(copy.deepcopy(model), [128] * 4)
    monkeypatch.setattr(broken, lambda *_: 1 / 0)
    limited(64 * MIB)
    assert train(model, [128] * 4) == pytest.approx(wanted, rel=1e-4)
    assert "ZeroDivisionError" in warnings_in(caplog)[0]


def test_a_frozen_teacher_keeps_to_the_limit(limited, caplog):  # noqa: F811
    student, teacher = Net(1), Net(2).requires_grad_(False)
    x = teacher.batch(4, 1024)
    wanted, limit = teacher(x), limited(1500 * KIB)
    train(student, [8])
    torch.testing.assert_close([teacher(x), teacher(x)], [wanted] * 2)
    assert alive_bytes() + peak_of(lambda: teacher(x)) <= limit
    assert not warnings_in(caplog)


def test_a_frozen_model_that_plainly_fits_is_not_traced(limited):  # noqa: F811
    teacher, counts = Net(2).requires_grad_(False), torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    limited(64 * MIB)
    teacher(teacher.batch())
    assert counts["unique_graphs"] == before


def test_what_no_plan_can_lower_is_never_over_in_silence(limited, caplog):  # noqa: F811
    model, encoder = Net(1), nn.Sequential(nn.Linear(16, 512), nn.Tanh()).requires_grad_(False)
    limited(2 * MIB)
    train(model, [8] * 5)
    encoder(model.batch(4, 512))
    with torch.no_grad():
        model(model.batch(4, 2048), cache=object())
    train(model, [8], forward=lambda x: model(x) + torch.zeros(MIB).sum())
    found = warnings_in(caplog)
    assert ["over device_memory" in each for each in found] == [True] * 3
    assert [each.partition(":")[0] for each in found] == ["Sequential", "Net", "Net"]


FAILURES = []


@torch.library.custom_op("tests::runs_out", mutates_args=())
def runs_out(x: torch.Tensor) -> torch.Tensor:
    if FAILURES and FAILURES.pop(0):
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return x.clone()


runs_out.register_fake(torch.empty_like)
runs_out.register_autograd(lambda _, gradient: gradient)


class Failing(nn.Module):
    def forward(self, x):
        return runs_out(x)


def test_a_call_that_runs_out_of_memory_runs_again_from_the_same_state(limited):  # noqa: F811
    def results(failures):
        torch.manual_seed(0)
        model = Net(3)
        for block in model.blocks:
            block.extend([nn.Dropout(), nn.BatchNorm1d(128), Failing()])
        train(model, [128] * 3)
        FAILURES[:] = failures
        return train(model, [128] * 2), model.state_dict()

    wanted = results([])
    limited(4 * MIB)
    torch.testing.assert_close(results([False, False, True]), wanted, rtol=1e-3, atol=1e-4)
    assert not FAILURES
    with pytest.raises(torch.OutOfMemoryError, match=r"device_memory .* ran out in blocks\.0"):
        results([True] * 3)


def test_batch_size_finders_know_our_refusal(limited):  # noqa: F811
    from accelerate.utils import find_executable_batch_size
    from lightning.pytorch.utilities.memory import is_oom_error

    model = Net()
    limit = limited(1500 * KIB)
    with pytest.raises(torch.OutOfMemoryError) as error:
        train(model, [256], size=64)
    assert is_oom_error(error.value)
    del error
    search = find_executable_batch_size(lambda size: (train(model, [256] * 2, size=size), size), 16)
    assert 2 <= (size := search()[1]) < 16
    assert total_of(model, 256, size=size) <= limit


def test_the_census_leaves_other_threads_and_the_scripts_variables_alone(limited, monkeypatch):  # noqa: F811
    model, is_building, has_trained, built = Net(1), threading.Event(), threading.Event(), []

    def items():
        yield from range(40)
        is_building.set()
        has_trained.wait()

    limited(64 * MIB)
    thread = threading.Thread(target=lambda: built.append(tuple(items())))
    thread.start()
    is_building.wait()
    for name in ("get_objects", "get_referrers"):
        monkeypatch.delattr(gc, name)
    held = torch.zeros(MIB)
    references = sys.getrefcount(held)
    train(model, [8] * 2)
    has_trained.set()
    thread.join()
    assert built == [tuple(range(40))]
    assert sys.getrefcount(held) == references
    assert steps()["other_bytes"].min() >= held.nbytes


def test_disable_restores_torch_and_the_screen_stays_quiet():
    source = """
import torch, compile_budget
from compile_budget.compat.patches import PATCHES
from integrations.test_scripts import Language, TOKENS, LOGITS
from torch.optim import optimizer as hooks

def torchs():
    kernels = torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type")
    steps = {**hooks._global_optimizer_pre_hooks}, {**hooks._global_optimizer_post_hooks}
    return [x.current() for x in PATCHES], kernels, steps

model, before = Language(2), torchs()
optimizer = torch.optim.AdamW(model.parameters())
compile_budget.enable(device_memory=2 * LOGITS, compiler="eager")
for _ in range(4):
    loss, logits = model(TOKENS.clone())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
assert torchs() != before
compile_budget.disable()
assert torchs() == before
torch.zeros(1).data = logits
"""
    lines = run_python(source).stderr.splitlines()
    assert [line for line in lines if not line.startswith("[compile_budget] Language: ")] == []
    assert len(lines) <= 12


def test_accumulating_under_a_bare_peak_memory_says_that_it_is_over(caplog):
    model = Net(4, 64)
    weights = sum(x.nbytes for x in model.parameters())
    options = {"peak_memory": (limit := weights + 600 * KIB), "compiler": "eager"}
    forward, x = torch.compile(model, backend="budgeted", options=options), model.batch(4, 64)
    for _ in range(4):
        forward(x).backward()
    model.zero_grad()
    peak = peak_of(lambda: [forward(x).backward() for _ in range(2)])
    assert [f"took {format_bytes(peak)}" in each for each in warnings_in(caplog)] == [peak > limit]
