"""Each rewrite says in the log where it applied, or why it declined."""

import pytest
import torch
from support import budgeted, last_graph, table
from torch import nn

from compile_budget.passes import REWRITES

WORDS = torch.arange(256) % 200


def notes(loss, budget=0, **options):
    embedding, head = nn.Embedding(200, 8), nn.Linear(8, 200, bias=False)
    head.weight = embedding.weight
    budgeted(lambda x: loss(head(embedding(x).tanh())), budget, **options)(WORDS)
    rows = table("rewrites").set_index("rewrite").drop(["backward in stages", "lazy outputs"])
    assert rows.index.tolist() == [rewrite.name for rewrite in REWRITES]
    assert ((rows["places"] == 0) == rows["reason"].notna()).all()
    return {name: row.places or row.reason for name, row in rows.iterrows()}


def cross_entropy(logits):
    return nn.functional.cross_entropy(logits, WORDS)


def test_a_precondition_that_fails_is_the_reason():
    found = notes(cross_entropy)
    assert found["embedding by rows"] == found["masks as bytes"] == "it needs compiler='inductor'"
    assert "no native_dropout" in found["dropout from its mask"]


def test_plain_compile_has_none():
    assert set(notes(cross_entropy, 1).values()) == {"plain compile's own graphs run"}


@pytest.mark.slow
def test_those_that_apply_are_counted():
    found = notes(cross_entropy, compiler="inductor")
    assert found["loss in chunks"] == last_graph()["loss_chunks"] > 1
    assert found["scatter into a sum"] == 1


@pytest.mark.slow
def test_the_op_that_prevents_one_is_named():
    found = notes(lambda logits: logits.cumsum(0).square().mean(), compiler="inductor")
    assert found["regions in tiles"].startswith("cumsum needs all the rows of")
