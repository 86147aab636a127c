"""The one line on models that it knows nothing of, against eager."""

import copy
import pickle
import random

import pytest
import torch
from integrations.architectures import ARCHITECTURES, decoder, padded, text
from step.test_device_memory import (  # noqa: F401
    Net,
    calls,
    graphs,
    limited,
    no_earlier_optimizers,
    steps,
    total_of,
    train,
)
from support import alive_bytes, peak_of, some_of, table, warnings_in

from compile_budget.config.options import OWN_KNAPSACKS
from compile_budget.errors import UsageError
from compile_budget.integrations.blocks import blocks_of

pytestmark = pytest.mark.slow


def trained(model, loss_of, steps=range(6)):
    """What a few steps leave. The random numbers are eager's, so dropout can stay on."""
    losses, optimizer = [], torch.optim.SGD(model.parameters(), 0.01)
    for step in steps:
        torch.manual_seed(step)
        (loss := loss_of(model, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {"losses": losses, **model.state_dict()}


@pytest.mark.parametrize("name", some_of([*ARCHITECTURES], 3, 8))
def test_it_trains_as_in_eager_within_the_limit(name, limited, caplog):  # noqa: F811
    build, loss_of, classes = ARCHITECTURES[name]
    model = build().train()
    assert {type(block).__name__ for block in blocks_of(model).values()} >= classes
    twin = copy.deepcopy(model)
    wanted = trained(twin, loss_of)
    eager = peak_of(lambda: trained(copy.deepcopy(model), loss_of, [1]))
    limit = limited(int(0.65 * eager))
    torch.testing.assert_close(trained(model, loss_of), wanted, rtol=1e-3, atol=1e-4)
    assert steps()["peak_bytes"].max() <= limit
    before = alive_bytes()
    assert (
        limit - eager / 3 < before + peak_of(lambda: trained(model, loss_of, range(6, 10))) <= limit
    )
    assert {*calls()["block"]} - {"the head"} >= classes
    assert not warnings_in(caplog)


def test_blocks_that_are_called_twice_or_not_at_all_are_within_the_limit(limited, caplog):  # noqa: F811
    draw, counts = random.Random(0), []

    def some_times(block, x):
        for _ in range(draw.choice(counts)):
            x = block(x)
        return x

    model, limit = Net(8, between=some_times), limited(4 << 20)
    for step, counts in enumerate([[1], [1], [1], [2], [0, 1], [0, 1, 2], [0, 1], [3], [1]]):  # noqa: B007
        # The first steps are the product's to measure, which it cannot under the test's profiler.
        if step < 3:
            train(model, [256], torch.optim.SGD(model.parameters()))
        else:
            assert total_of(model, 256, optimizer=torch.optim.SGD(model.parameters())) <= limit
    assert steps()["fits"].all()
    assert calls().groupby("batch").size().max() == 24


@pytest.mark.parametrize("is_padded", [False, True])
def test_attention_gets_a_mask_only_where_eager_gives_it_one(is_padded, limited):  # noqa: F811
    model = decoder("Llama")
    ids = torch.randint(1000, (2, 1024))
    mask = torch.ones_like(ids).tril(1000 if is_padded else 1024)
    limited(24 << 20 if is_padded else 6 << 20)
    for _ in range(3):
        model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
    assert {*calls()["row"]} & {"plan", "plan, checkpointed"}
    assert table("decisions")["shape"].str.contains("1024x1024").any() == is_padded


@pytest.mark.parametrize("solver", some_of(OWN_KNAPSACKS, 1, 2))
def test_a_knapsack_plans_one_block_however_many_there_are(solver, limited):  # noqa: F811
    model = decoder("Llama", num_hidden_layers=32, vocab_size=100)
    wanted = trained(
        copy.deepcopy(model),
        small_text := lambda model, _: (
            model(input_ids=(ids := torch.randint(100, (2, 128))), labels=ids).loss
        ),
        range(4),
    )
    limit = limited(10 << 20, solver=solver)
    torch.testing.assert_close(trained(model, small_text, range(4)), wanted, rtol=1e-3, atol=1e-4)
    assert steps()["peak_bytes"].max() <= limit
    (graph,) = graphs().query("model == 'LlamaDecoderLayer'").to_dict("records")
    assert (graph["solver"], graph["outer_model"]) == (solver, "LlamaForCausalLM")
    assert 0 < graph["saved_bytes"] < graph["plain_saved_bytes"]
    assert 0 < len(table("knapsacks")) < 32
    assert table("decisions")["module"].str.extract(r"layers\.(\d+)")[0].nunique() == 1
    last = calls().query("batch == batch.max() and block == 'LlamaDecoderLayer'")
    assert last["module"].tolist() == [f"model.layers.{layer}" for layer in range(32)]
    assert graph["graph_id"] in {*last["graph_id"]}


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_recomputes_only_what_the_limit_needs(is_reentrant, limited):  # noqa: F811
    model = decoder("Llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    wanted = trained(copy.deepcopy(model), padded, range(3))
    limited(256 << 20)
    torch.testing.assert_close(trained(model, padded, range(3)), wanted)
    assert calls()["recomputed_flops"].sum() == 0 < len(calls())
    assert model.is_gradient_checkpointing


def test_a_cache_is_filled_at_once_if_it_was_asked_for_and_else_when_it_is_read(limited):  # noqa: F811
    model, ids = decoder("Llama", num_hidden_layers=2), torch.randint(1000, (1, 8))

    def next_logits(**asked):
        cache = model(input_ids=ids, **asked).past_key_values
        return model(input_ids=ids[:, :1], past_key_values=cache).logits

    wanted = next_logits()
    limited(256 << 20)
    text(model, 0).backward()
    torch.testing.assert_close(next_logits(), wanted)
    assert pickle.loads(pickle.dumps(model(input_ids=ids).past_key_values)).get_seq_length() == 8
    for change in (torch.optim.AdamW(model.parameters(), 0, fused=True).step, model.eval):
        stale = model.train()(input_ids=ids).past_key_values
        change()
        with pytest.raises(UsageError, match="Pass use_cache=True"):
            stale.get_seq_length()
    torch.testing.assert_close(next_logits(use_cache=True), wanted)
    with torch.no_grad():
        torch.testing.assert_close(next_logits(), wanted)
    wrapper = torch.nn.ModuleDict({"model": model})
    wrapper.forward = lambda: next_logits(use_cache=True)
    torch.testing.assert_close(wrapper(), wanted)
