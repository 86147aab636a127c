"""What an expert patches into a Llama for a long context.

Each block is checkpointed, and the MLP and the loss are done in ranges of tokens.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

CHUNKS = 16


class InRanges(torch.autograd.Function):
    """The backward makes each range again, and the weights take their gradients as it goes."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        ctx.function = function
        ctx.save_for_backward(x)
        return torch.cat([function(part, i) for i, part in enumerate(x.chunk(CHUNKS, 1))], 1)

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[None, torch.Tensor]:
        (x,) = ctx.saved_tensors
        result = torch.empty_like(x)
        ranges = zip(*(each.chunk(CHUNKS, 1) for each in (x, incoming, result)), strict=True)
        for index, (part, gradient, target) in enumerate(ranges):
            with torch.enable_grad():
                ctx.function(part := part.detach().requires_grad_(), index).backward(gradient)
            target.copy_(part.grad)
        return None, result


def patched(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """The loss of a batch of tokens."""
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for mlp in (layer.mlp for layer in model.model.layers):
        mlp.forward = lambda x, whole=mlp.forward: InRanges.apply(lambda part, _: whole(part), x)

    def loss(ids: torch.Tensor) -> torch.Tensor:
        labels = functional.pad(ids, (0, 1), value=-100)[:, 1:].chunk(CHUNKS, 1)

        def by_token(hidden: torch.Tensor, index: int) -> torch.Tensor:
            logits = model.lm_head(hidden).float().flatten(0, 1)
            each = functional.cross_entropy(logits, labels[index].flatten(), reduction="none")
            return each.view(hidden.shape[:2])

        hidden = model.model(input_ids=ids).last_hidden_state
        return InRanges.apply(by_token, hidden).sum() / ids[:, 1:].numel()

    return loss
