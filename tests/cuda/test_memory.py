"""What is particular to a GPU's allocator and kernels."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import (
    COMPILERS,
    SkipNet,
    Transformer,
    budgeted,
    held_by_autograd,
    last_decisions,
    last_graph,
    measured_peak,
    run_python,
    table,
    warnings_in,
)
from torch import nn
from torch._inductor.fx_passes import pad_mm
from torch.distributed.tensor import parallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import compile_budget
from benchmarks.breadth import peaks
from compile_budget.units import MIB


def peaks_of(model, forward, *inputs):
    return peaks(model, lambda: forward(*inputs).backward())


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("build", "size"),
    [(lambda: Transformer(4, 256, dropout=0.1), (31, 500)), (lambda: SkipNet(64), (15, 120))],
)
def test_the_limit_holds(build, size, dtype, compiler):
    model = build().to("cuda", dtype)
    x = model.batch(*size).to("cuda", dtype)
    budgeted(model, 1)(x)
    limit = int(0.65 * last_graph()["plain_peak_bytes"])
    forward = budgeted(model, compiler=compiler, peak_memory=limit)
    first, peak = peaks_of(model, forward, x)
    assert last_graph()["fits"]
    assert first <= limit
    assert peak <= last_graph()["predicted_peak_bytes"] <= min(limit, 1.1 * peak)
    assert last_graph()["saved_bytes"] == pytest.approx(
        held_by_autograd(model, forward, x), rel=0.02
    )


@pytest.mark.parametrize("compiler", COMPILERS)
def test_blocks_that_the_allocator_does_not_split(compiler):
    layers = (nn.Sequential(nn.Linear(768, 768), nn.GELU()) for _ in range(12))
    model, x = nn.Sequential(*layers).cuda(), torch.randn(8800, 768, device="cuda")
    limit = int(168.7 * MIB)
    forward = budgeted(lambda x: model(x).square().mean(), compiler=compiler, peak_memory=limit)
    assert max(peaks_of(model, forward, x)) <= last_graph()["predicted_peak_bytes"] <= limit


def test_the_workspace_of_a_mixed_order_reduction_is_counted():
    model = nn.Sequential(nn.Linear(768, 768), nn.LayerNorm(768), nn.Linear(768, 8)).cuda()
    before = torch._inductor.metrics.codegen_mix_order_reduction
    forward = budgeted(lambda x: model(x).square().mean(), 0, "inductor", fx_graph_cache=False)
    _, peak = peaks_of(model, forward, torch.randn(32768, 768, device="cuda"))
    assert torch._inductor.metrics.codegen_mix_order_reduction > before
    assert peak <= last_graph()["predicted_peak_bytes"] <= 1.03 * peak


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_with_dropout_and_a_mask_keeps_the_mask_small(dtype, compiler):
    heads, length = 16, 2048
    model = nn.ModuleList(nn.Linear(64, 64) for _ in range(2)).to("cuda", dtype)
    x = torch.randn(1, heads, length, 64, device="cuda", dtype=dtype)

    def loss(x, is_text):
        order = torch.arange(length, device="cuda")
        mask = (order[:, None] >= order) & is_text[:, None, None]
        for layer in model:
            x = layer(x)
            x = F.scaled_dot_product_attention(x, x, x, mask, dropout_p=0.1)
        return x.sum()

    is_text = torch.ones(1, length, dtype=torch.bool, device="cuda")
    first, peak = peaks_of(model, budgeted(loss, 0, compiler), x, is_text)
    assert max(first, peak) < heads * length**2 * x.element_size() / 2
    assert peak <= last_graph()["predicted_peak_bytes"]


@pytest.mark.parametrize("length", [1021, 1023])
def test_a_mask_whose_rows_are_padded_can_be_tried_at_a_smaller_size(length, caplog):
    model = nn.Linear(128, 128).to("cuda", torch.bfloat16)
    x = torch.randn(16, 8, length, 128, device="cuda", dtype=torch.bfloat16)
    mask = torch.ones(16, 1, length, length, dtype=torch.bool, device="cuda")

    def loss(x, mask):
        return F.scaled_dot_product_attention(*[model(x)] * 3, mask).float().square().mean()

    _, peak = peaks_of(model, budgeted(loss, compiler="inductor", peak_memory="64MiB"), x, mask)
    assert last_graph()["predicted_peak_bytes"] == pytest.approx(peak, rel=0.1)
    assert not any("scratch memory" in warning for warning in warnings_in(caplog))


@pytest.mark.parametrize("force_shape_pad", [False, True])
def test_a_head_that_inductor_pads_is_chunked(force_shape_pad):
    rows, classes = 4096, 50257
    model = nn.Sequential(nn.Linear(768, 768), nn.Tanh(), nn.Linear(768, classes, bias=False))
    model.to("cuda", torch.bfloat16)
    x = torch.randn(rows, 768, device="cuda", dtype=torch.bfloat16)
    labels, limit = torch.randint(classes, (rows,), device="cuda"), rows * classes * 2
    options = {"compiler": "inductor", "peak_memory": limit, "force_shape_pad": force_shape_pad}
    forward = budgeted(lambda x: F.cross_entropy(model(x).float(), labels), **options)
    assert max(peaks_of(model, forward, x)) <= limit
    assert last_graph()["loss_chunks"] > 1


def test_a_loop_over_a_loss_stores_one_tile_of_logits():
    rows, classes = 8192, 32000
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, classes, bias=False))
    model.to("cuda", torch.bfloat16)
    x = torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16)
    labels = torch.randint(classes, (rows,), device="cuda")
    options = {"compiler": "inductor", "peak_memory": "128MiB", "on_miss": "error"}
    budgeted(lambda x: F.cross_entropy(model(x).float(), labels), **options)(x)
    (loop,) = table("tiles").query("phase == 'backward'").itertuples()
    tile, gradient = rows // loop.tiles * classes * 2, model[1].weight.nbytes
    assert last_graph()["predicted_peak_bytes"] < 1.5 * tile + gradient + 4 * x.nbytes


def test_a_product_too_large_to_time_is_timed_smaller_and_as_unaligned(monkeypatch):
    timed = []

    def should_pad(match, left, right, *_):
        timed.append((*left.shape, right.shape[1]))

    monkeypatch.setattr(pad_mm, "should_pad", should_pad)
    model, x = nn.Linear(768, 50257).cuda(), torch.randn(4096, 768, device="cuda")
    with torch._functorch.config.patch(enable_autograd_cache=False):
        budgeted(lambda x: model(x).sum(), compiler="inductor", peak_memory="256MiB")(x)
    assert timed
    for rows, inner, columns in timed:
        assert 2 * 4 * (rows * inner + inner * columns + rows * columns) <= 256 * MIB
        assert sorted(size % 16 for size in (rows, inner, columns)) == [0, 0, 50257 % 16]


def test_a_nearly_full_gpu_is_a_miss(caplog):
    model, x = nn.Linear(8, 512).cuda(), torch.randn(1 << 14, 8, device="cuda")
    options = {"peak_memory": "1GiB", "on_miss": "error"}

    def loss(x):
        return model(x).sort(0).values[0].sum()

    room = torch.cuda.memory_reserved() + 40 * MIB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    with pytest.raises(Exception, match="Too little memory was free"):
        budgeted(loss, **options)(x)
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.compiler.reset()
    assert measured_peak(model, budgeted(loss, **options), x) <= last_graph().predicted_peak_bytes


def test_compiling_does_not_reset_the_users_peak_statistics():
    model = SkipNet().cuda()
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    before = torch.cuda.max_memory_allocated()
    budgeted(model, 0)(model.batch().cuda()).backward()
    assert torch.cuda.max_memory_allocated() == before


def test_tensor_parallelism_gives_no_warning(caplog):
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).cuda()
        styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, dist.init_device_mesh("cuda", (2,)), styles)
        options = {"compiler": "inductor", "peak_memory": "1GiB"}
        forward = budgeted(lambda x: model(x).square().mean(), **options)
        peak = measured_peak(model, forward, torch.randn(4096, 256, device="cuda"))
    finally:
        dist.destroy_process_group()
    assert last_decisions()["op"].str.contains("all_reduce").any()
    assert peak <= last_graph()["predicted_peak_bytes"]
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("compiler", COMPILERS)
def test_one_limit_holds_for_blocks_compiled_one_by_one(compiler):
    model = Transformer(6, 256, dropout=0.1).cuda()
    x = model.batch(31, 500).cuda()
    limit = int(0.4 * measured_peak(model, model, x))
    for block in model.blocks:
        block.compile(backend="budgeted", options={"compiler": compiler})
    plan = compile_budget.plan_step(lambda: model(x).backward(), limit)
    assert plan.fits
    assert 0.8 * limit < measured_peak(model, model, x) <= limit


def test_enable_and_a_declared_maximum():
    model = Transformer(4, 256).cuda()
    limit = int(0.5 * measured_peak(model, model, model.batch(32, 512).cuda()))
    forward = torch.compile(model)
    with compile_budget.enable(peak_memory=limit):
        for length in (64, 512):
            x = model.batch(32, length).cuda()
            torch._dynamo.mark_dynamic(x, 1, min=32, max=512)
            assert measured_peak(model, forward, x) <= limit


def wide_and_mostly_frozen():
    """Only at such a width does a copy take less time than a matmul."""
    model = Transformer(4, 2048).cuda().requires_grad_(False)
    model.blocks[0].norm.requires_grad_()
    return model


@pytest.mark.parametrize("compiler", COMPILERS)
def test_values_wait_in_pinned_memory_that_is_bounded_and_reused(compiler):
    model, limit, most = wide_and_mostly_frozen(), 500 * MIB, 700 * MIB
    options = {"peak_memory": limit, "host_memory": most, "on_miss": "error"}
    forward, x = budgeted(model, compiler=compiler, **options), model.batch(8, 500).cuda()
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)  # other tests'
    assert max(peaks_of(model, forward, x)) <= limit
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    forward(x).backward()
    assert table("transfers").drop_duplicates("node")["bytes"].sum() <= pinned
    assert pinned == torch.cuda.host_memory_stats()["allocated_bytes.current"]
    assert pinned - before <= most + MIB


SANITIZED = """
import os, sys, torch
from torch.cuda import _sanitizer
from support import Transformer, budgeted, table
from compile_budget.device.host import CudaLink

model = Transformer(4, 2048).cuda().requires_grad_(False)
x = model.batch(8, 500).cuda().requires_grad_()
forward = budgeted(model, peak_memory="500MiB", host_memory="1GiB")
forward(x).backward()
assert len(table("transfers"))
torch.cuda.synchronize()
Mode = _sanitizer.CUDASanitizerDispatchMode
check = Mode.__torch_dispatch__

def looking_inside_our_ops(mode, op, types, args=(), kwargs=None):
    if op.namespace != "compile_budget":
        return check(mode, op, types, args, kwargs)
    with mode:
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)

Mode.__torch_dispatch__ = looking_inside_our_ops
Mode.ignore_compile_internals = classmethod(lambda _: True)
_sanitizer.enable_cuda_sanitizer()
for _ in range(2):
    forward(x).backward()
start = CudaLink.start
CudaLink.start = lambda *args: start(*args) and (lambda: None)
try:
    forward(x).backward()
except _sanitizer.CUDASanitizerErrors:
    os._exit(0)  # The sanitizer's hooks abort the interpreter's own exit.
sys.exit("The sanitizer does not notice when the waits are left out.")
"""


def test_the_sanitizer_finds_no_race_between_copies_and_compute():
    run_python(SANITIZED)
