"""Logits that are returned beside a loss, and made only if they are read."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import COMPILERS, budgeted, measured_peak, peak_of, results, table, warnings_in
from torch import nn
from torch.nn.functional import cross_entropy

from compile_budget.errors import UsageError

WIDTH, CLASSES = 16, 400


class Model(nn.Module):
    def __init__(self, finish=lambda logits: logits):
        super().__init__()
        self.embedding, self.body = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.finish = nn.Linear(WIDTH, CLASSES), finish

    def forward(self, tokens):
        logits = self.finish(self.head(self.body(self.embedding(tokens)).tanh()))
        loss = cross_entropy(logits.flatten(0, 1).float(), tokens.roll(1, 1).flatten())
        return {"loss": loss, "logits": logits}


def tokens(batch=4, length=32):
    return torch.randint(CLASSES, (batch, length))


def lazily(model, budget=1, **options):
    return budgeted(model, budget, lazy_outputs=True, **options)


def note():
    row = table("rewrites").query("rewrite == 'lazy outputs'").iloc[0]
    return row["places"] or row["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("compiler", COMPILERS)
def test_unread_logits_take_no_memory_and_get_no_gradient_buffer(compiler):
    model, batch, kept = Model(), tokens(8, 256), []
    limit = batch.numel() * CLASSES * 4 // 2
    forward = lazily(model, None, compiler=compiler, peak_memory=limit, on_miss="error")

    def loss_of(batch):
        output = forward(batch)
        kept[:] = [output["logits"], output["logits"].detach().double().to(torch.bfloat16)]
        return output["loss"]

    assert measured_peak(model, loss_of, batch) <= limit
    wanted = results(model, lambda x: model(x)["loss"], batch)
    torch.testing.assert_close(results(model, loss_of, batch), wanted)
    torch.testing.assert_close(kept[0], model(batch)["logits"])
    torch.testing.assert_close(kept[1], model(batch)["logits"].bfloat16())
    with torch.no_grad():
        loss_of(batch)
        assert peak_of(lambda: loss_of(batch)) <= limit
    assert note() == 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return 2 * x

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


def saved_and_loaded(logits):
    torch.save(logits.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def written_through_an_alias(logits):
    early = logits.detach().double()
    logits.detach()[0].zero_()
    return logits.detach() + early


def as_data(logits):
    other = torch.zeros(1)
    other.data = logits
    return other


def with_new_data(logits):
    logits.data = torch.ones(logits.shape)
    return logits + 0


READS = {
    "argmax": lambda x: x.argmax(-1),
    "index": lambda x: x[1, :3],
    "in a list": lambda x: torch.cat([x, x.detach()]),
    "numpy": lambda x: x.detach().cpu().numpy(),
    "array": lambda x: np.asarray(x.detach()),
    "list": lambda x: x.tolist(),
    "data": lambda x: x.data + 0,
    "saved": saved_and_loaded,
    "pickled": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "copied": lambda x: copy.deepcopy(x.detach()),
    "dlpack": lambda x: torch.from_dlpack(x.detach()),
    "in place": lambda x: x.detach().mul_(2).transpose_(0, 1),
    "alias": written_through_an_alias,
    "compiled": lambda x: torch.compile(lambda y: y.detach().sin() + 1, backend="aot_eager")(x),
    "inference": torch.inference_mode()(lambda x: x.detach().float().sum(-1)),
    "function": Doubled.apply,
    "one graph": torch.compile(lambda x: x.tanh().mean(), backend="aot_eager", fullgraph=True),
    "capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())),
    "applied": lambda x: x.detach()[:1, :1].apply_(abs),
    "as data": as_data,
    "new data": with_new_data,
    "parameter": lambda x: nn.ParameterList([nn.Parameter(x.detach())]).double()[0] + 0,
    "sizes": lambda x: (x.shape, x.stride(), x.requires_grad, len(repr(x.detach()))),
}


def test_every_way_to_read_gives_the_value():
    model, batch = Model(), tokens()
    forward = lazily(model)
    for name, read in READS.items():
        given, wanted = (read(each(batch)["logits"]) for each in (forward, model))
        torch.testing.assert_close(given, wanted, msg=name)
    assert note() == 1


ROW_READS = {
    "argmax": lambda x: x[:, :-1].argmax(-1),
    "kept": lambda x: x.transpose(0, 1)[1:].argmin(2, keepdim=True),
    "max": lambda x: tuple(x.float().max(dim=-1)),
    "top": lambda x: tuple(x.view(-1, CLASSES).topk(3)),
    "logsumexp": lambda x: x.detach()[0].logsumexp(-1),
    "sum": lambda x: x.sum(-1, dtype=torch.float64),
    "masked": lambda x: x.detach()[torch.eye(8, 256, dtype=torch.bool)],
    "gathered": lambda x: x.gather(-1, torch.ones(8, 256, 2, dtype=torch.long)),
    "one row": lambda x: x[0, -1].argmax(-1),
    "a corner": lambda x: x[1, :3, 2:9:3].tolist(),
    "last tokens": lambda x: x[:, -1].detach().double().t()[1:].clone(),
    "chosen": lambda x: x.detach()[:, torch.tensor([3, -1])],
}


def test_a_read_by_rows_never_makes_them_whole():
    model, batch = Model(lambda logits: 3 * torch.tanh(logits / 3)), tokens(8, 256)
    logits, wanted = lazily(model)(batch)["logits"], model(batch)["logits"]
    for name, read in ROW_READS.items():
        torch.testing.assert_close(read(logits), read(wanted), msg=name)
        assert peak_of(lambda read=read: read(logits)) < wanted.nbytes / 4, name
    mask = wanted > 1
    for read in (lambda x: x.argmax(1), lambda x: x[..., 5].sum(), lambda x: x[mask], torch.argmax):
        torch.testing.assert_close(read(lazily(model)(batch)["logits"]), read(wanted))


def test_a_float8_head():
    def forward(x):
        logits = nn.functional.linear(x.tanh(), head.to(x.dtype))
        return logits.logsumexp(-1).mean(), logits

    head = torch.randn(CLASSES, WIDTH).to(torch.float8_e4m3fn)
    x = torch.randn(64, WIDTH, requires_grad=True)
    torch.testing.assert_close(lazily(forward)(x), forward(x))
    assert note() == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("read", [torch.sin, Doubled.apply, lambda x: x.double().add_(1).square()])
def test_gradients_flow_through_what_is_read(read, dynamic):
    model = Model(lambda logits: 3 * torch.tanh(logits / 3).view(len(logits), -1, CLASSES))
    forward = lazily(model, 0, dynamic=dynamic)

    def loss_of(output):
        return output["loss"] + read(output["logits"]).mean().float()

    for batch in [tokens(), tokens(3, 17)][: 1 + dynamic]:
        wanted = results(model, lambda x: loss_of(model(x)), batch)
        torch.testing.assert_close(results(model, lambda x: loss_of(forward(x)), batch), wanted)
    assert note() == 1


def test_autocast_is_as_in_the_forward_whenever_it_is_read():
    model, batch = Model(), tokens()
    with torch.autocast("cpu", torch.bfloat16):
        given, wanted = lazily(model)(batch)["logits"], model(batch)["logits"]
    plain = lazily(model)(batch)["logits"]
    assert torch.equal(given, wanted)
    with torch.autocast("cpu", torch.bfloat16):
        plain = plain.clone()
    assert torch.equal(plain, model(batch)["logits"])


def nudge_one_entry(weight):
    weight.data[7, 3] = weight.data[7, 3].nextafter(weight.new_tensor(9))


CHANGES = {
    "fused optimizer": lambda weight: torch.optim.AdamW([weight], fused=True).step(),
    "one bit": nudge_one_entry,
    "signs": lambda weight: weight.data.neg_(),
    "order": lambda weight: weight.data.copy_(weight.data.flip(1)),
    "freed": lambda weight: weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_is_never_stale(change):
    model, batch = Model().bfloat16(), tokens()
    wanted, forward = model(batch)["logits"], lazily(model)
    early, late = forward(batch), forward(batch)
    late["loss"].backward()
    early["logits"].sum()
    CHANGES[change](model.head.weight)
    assert torch.equal(early["logits"], wanted)
    assert torch.equal(late["logits"].float(), wanted.float())


def test_a_change_that_torch_cannot_see_is_an_error():
    model = Model()
    weights = model.head.weight.detach().numpy()
    logits = lazily(model)(tokens())["logits"]
    weights[3, 3] += 1
    with pytest.raises(UsageError, match="behind torch's back"):
        logits.sum()


def test_weights_in_a_mapped_file_are_copied_in_time(tmp_path):
    model, batch = Model(), tokens()
    torch.save(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            wanted, output = model(batch)["logits"], lazily(model)(batch)
        if output["loss"].requires_grad:
            output["loss"].backward()
        model.head.weight.data.neg_()
        assert torch.equal(output["logits"], wanted)


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (lambda logits: logits.div_(2), "div_ makes it"),
        (lambda logits: nn.functional.dropout(logits), "not known to be safe"),
        (lambda logits: (logits[0].zero_(), logits)[1], "in place"),
    ],
)
def test_what_cannot_be_put_off_is_made_and_told_of(finish, reason, caplog):
    model, batch = Model(finish), tokens()
    torch.manual_seed(0)
    given = lazily(model)(batch)
    torch.manual_seed(0)
    torch.testing.assert_close(given, model(batch))
    assert reason in note()
    assert reason in warnings_in(caplog)[0]


def test_logits_without_a_loss_are_simply_made(caplog):
    assert type(lazily(nn.Linear(WIDTH, CLASSES))(torch.randn(64, WIDTH))) is torch.Tensor
    assert warnings_in(caplog) == []


def assign(weight):
    weight.data = weight.data * 2


@pytest.mark.parametrize(
    "update", [lambda x: x.data.mul_(2), lambda x: torch._foreach_mul_([x], 2), assign]
)
def test_a_weight_that_the_forward_updates_unseen(update):
    def forward(x, codes):
        logits = nn.functional.linear(x.tanh(), codes)
        update(codes)
        return logits.logsumexp(-1).mean(), logits

    x, codes = torch.randn(64, WIDTH, requires_grad=True), torch.randn(CLASSES, WIDTH)
    torch.testing.assert_close(lazily(forward)(x, codes.clone()), forward(x, codes.clone()))


def test_a_view_without_gradients_and_a_wider_scalar():
    def forward(x):
        with torch.no_grad():
            weight = head.weight.t()
        logits = x.tanh() @ weight / temperature
        return logits.logsumexp(-1).mean(), logits

    head, temperature = nn.Linear(WIDTH, CLASSES).bfloat16(), torch.tensor(0.7001)
    x = torch.randn(64, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    logits = lazily(forward)(x)[1]
    assert torch.equal(logits, forward(x)[1])
    logits.sum().backward()
    assert head.weight.grad is None
    assert note() == 1


def test_cpp_that_takes_its_memory_without_an_op_gets_an_error():
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch._C._to_dlpack(lazily(Model())(tokens())["logits"].detach())


def test_a_graph_break_before_the_loss_is_told_of(caplog):
    lazily(Model(lambda logits: (torch._dynamo.graph_break(), logits)[1]))(tokens())
    assert "after a graph break" in warnings_in(caplog)[0]


@pytest.mark.slow
def test_the_last_of_ddps_buckets_is_lazy_too():
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        model, batch = Model(), tokens()
        model.body = nn.Sequential(
            nn.Linear(WIDTH, 640), nn.Linear(640, 640), nn.Linear(640, WIDTH)
        )
        forward = lazily(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
        logits = forward(batch)["logits"]
    finally:
        dist.destroy_process_group()
    assert len(table("graphs")) > 1
    assert type(logits) is not torch.Tensor
    torch.testing.assert_close(logits, model(batch)["logits"])
