"""Update each weight during the backward, so that the gradients never exist all at once.

python examples/train_in_backward.py
"""

from collections.abc import Callable
from functools import partial

import torch
from train_blocks import ByteModel, random_batch

import compile_budget

STEPS, RATE = 20, 1e-3


def updating_in_backward(model: torch.nn.Module) -> Callable[[torch.Tensor], float]:
    optimizers = {p: torch.optim.AdamW([p], lr=RATE, fused=True) for p in model.parameters()}

    def update(parameter: torch.Tensor) -> None:
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    compiled = torch.compile(model, backend="budgeted")

    def train_step(tokens: torch.Tensor) -> float:
        loss = compiled(tokens)
        loss.backward()
        return loss.item()

    return train_step


def main() -> None:
    torch.manual_seed(0)
    model, usual = ByteModel(layers=8, width=128), ByteModel(layers=8, width=128)
    usual.load_state_dict(model.state_dict())
    batches = [random_batch(size=2) for _ in range(STEPS)]

    # The gradients alone take 8.3 MiB.
    train_step = updating_in_backward(model)
    first = compile_budget.plan_step(partial(train_step, batches[0]), peak_memory="4MiB")
    losses = [first.result, *map(train_step, batches[1:])]
    for step in (0, STEPS // 2, STEPS - 1):
        print(f"step {step:2}  loss {losses[step]:.3f}")

    optimizer = torch.optim.AdamW(usual.parameters(), lr=RATE, fused=True)
    for tokens in batches:
        usual(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), usual.state_dict(), rtol=1e-3, atol=1e-4)
    print(f"After {STEPS} steps the weights are those of the usual loop.")


if __name__ == "__main__":
    main()
