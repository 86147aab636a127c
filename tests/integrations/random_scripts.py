"""Small training scripts that are put together from parts, and run in eager and under the line.

python tests/integrations/random_scripts.py FIRST LAST [COMPILER]
"""

import copy
import gc
import io
import logging
import random
import sys
import traceback
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

import compile_budget
from compile_budget.device.census import census
from compile_budget.errors import UsageError

WIDTH, CLASSES, STEPS = 8, 256, 5
LOGITS = 8 * CLASSES * 2 * 32  # bytes, of the longest batch
PARTS = {
    "body": ["blocks", "blocks", "one piece", "untraceable", "counting"],
    "loss": ["inside", "outside"],
    "head": ["plain", "tied", "frozen"],
    "outputs": ["logits", "logits", "an unused head", "an activation"],
    "noise": [None, "dropout", "batch norm"],
    "room": [2, 5, 12, 1000],  # in logits
    "lengths": ["fixed", "fixed", "changing"],
    "loop": ["plain", "closure", "by hand", "through data", "sam", "in hooks", "scaler"],
    "accumulated": [1, 1, 2],
    "read": [None, "argmax", "top", "masked", "whole", "numpy", "second loss", "assigned", "moved"],
    "when": ["at once", "after the backward", "after the step", "next step", "at the end"],
    "hook": [None, None, "forward", "activation", "retained", "logits", "weight", "penalty"],
    "frozen later": [False, False, True],
    "evaluation": [None, "no_grad", "inference_mode", "ema", "ema by data"],
    "teacher": [False, False, False, True],
    "resumed": [False, False, True],
}


def parts_of(seed):
    chance = random.Random(seed)
    parts = {name: chance.choice(choices) for name, choices in PARTS.items()}
    parts["accumulated"] = 1 if parts["loop"] in ("in hooks", "sam") else parts["accumulated"]
    return parts


class Block(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)
        noises = {"dropout": nn.Dropout(0.2), "batch norm": nn.BatchNorm1d(WIDTH)}
        self.noise, self.kind, self.calls = (
            noises.get(parts["noise"], nn.Identity()),
            parts["body"],
            0,
        )

    def forward(self, x):
        if self.kind == "counting":
            self.calls += 1
            x = x * (1 + 1 / self.calls)
        if self.kind == "untraceable":
            x = x / (1 + x.detach().std().item())
        return x + self.noise(self.down(self.up(x).tanh()).flatten(0, 1)).view_as(x)


class Model(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.parts, self.embedding = parts, nn.Embedding(CLASSES, WIDTH)
        self.head, self.other = nn.Linear(WIDTH, CLASSES), nn.Linear(WIDTH, 2)
        is_whole = parts["body"] == "one piece"
        self.body = Block(parts) if is_whole else nn.Sequential(Block(parts), Block(parts))
        if parts["head"] == "tied":
            self.head.weight = self.embedding.weight
        self.head.requires_grad_(parts["head"] != "frozen")

    def forward(self, tokens, shift):
        first = self.embedding(tokens) + shift
        hidden = self.body(first)
        logits = self.head(hidden)
        loss = loss_of(logits, tokens) if self.parts["loss"] == "inside" else None
        more = {"an unused head": lambda: self.other(hidden), "an activation": lambda: first}
        return loss, logits, more.get(self.parts["outputs"], lambda: None)()


def loss_of(logits, tokens):
    return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


READS = {
    "argmax": lambda x: x[:, :-1].argmax(-1),
    "top": lambda x: x.detach().float().topk(3).indices,
    "masked": lambda x: x[torch.ones(x.shape[:2], dtype=torch.bool).tril(3)].detach(),
    "whole": lambda x: x.detach().sin().sum(),
    "numpy": lambda x: torch.tensor(x.detach().numpy().max()),
    "moved": lambda x: x.detach().to(torch.float32).cpu().sum(1),
}


@dataclass(eq=False)
class Script:
    parts: dict
    seed: int

    def run(self):
        """Return all that it saw."""
        torch.manual_seed(self.seed)
        self.seen, self.unread, self.activations = [], [], []
        self.model = Model(self.parts).double()
        self.teacher = Model(self.parts | {"loss": "outside"}).double().requires_grad_(False)
        self.average = copy.deepcopy(self.model.state_dict())
        self.scaler = torch.amp.GradScaler("cpu", 4.0, enabled=self.parts["loop"] == "scaler")
        self.set_up_the_optimizer()
        for self.step in range(STEPS):
            self.change()
            self.update()
            self.read("after the step")
            self.evaluate()
        self.read("at the end", "next step")
        return [*self.seen, dict(self.model.state_dict()), torch.rand(1)]

    def set_up_the_optimizer(self):
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, 0.5, weight_decay=0.01)
        trained = (x for x in self.model.parameters() if x.requires_grad)
        for weight in trained if self.parts["loop"] == "in hooks" else ():
            weight.register_post_accumulate_grad_hook(descend)

    def change(self):
        """What a script does to its model once it has trained for a while."""
        model, hook = self.model, self.parts["hook"]
        block = model.body if self.parts["body"] == "one piece" else model.body[1]
        if self.step == 3 and hook == "forward":
            block.up.register_forward_hook(lambda *call: 1.5 * call[2])
        if self.step == 3 and hook in ("activation", "retained"):
            block.up.register_forward_hook(lambda *call: self.activations.append(call[2]))
        if self.step == 3 and hook == "weight":
            block.down.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        if self.step == 2 and self.parts["frozen later"]:
            block.up.requires_grad_(False)
        if self.step == 4 and self.parts["resumed"]:
            torch.save((model.state_dict(), self.optimizer.state_dict()), file := io.BytesIO())
            weights, moments = torch.load(io.BytesIO(file.getvalue()))
            self.model = Model(self.parts).double()
            self.model.load_state_dict(weights)
            self.set_up_the_optimizer()
            self.optimizer.load_state_dict(moments)

    def batch(self):
        length = [32, 20, 27][self.step % 3 * (self.parts["lengths"] == "changing")]
        shift = torch.zeros(2, length, WIDTH, dtype=torch.float64)
        return torch.randint(CLASSES, (2, length)), shift

    def gradients(self):
        self.model.zero_grad()
        for _ in range(self.parts["accumulated"]):
            self.micro_batch()
        self.seen.append(
            [x.grad if x.grad is None else x.grad + 0 for x in self.model.parameters()]
        )

    def micro_batch(self):
        (tokens, shift), read = self.batch(), self.parts["read"]
        hook = self.parts["hook"] if self.step >= 3 else None
        self.activations.clear()
        loss, logits, _ = self.model(tokens, shift.requires_grad_(hook == "penalty"))
        self.read("next step")
        if read == "assigned" and self.step % 2:
            logits.data = logits.data.clamp(-1, 1)
        loss = loss_of(logits, tokens) if loss is None else loss
        if read in ("second loss", "assigned") and self.step % 2:
            loss = loss + logits.square().mean()
        if self.parts["teacher"]:
            with torch.no_grad():
                taught = self.teacher(tokens, shift)[1].logsumexp(-1)
            loss = loss + (logits.logsumexp(-1) - taught).tanh().mean()
        if hook == "penalty":
            loss = loss + torch.autograd.grad(loss, shift, create_graph=True)[0].norm()
        watched = {"logits": [logits], "retained": self.activations[:1]}.get(hook, [])
        for each in watched:
            each.retain_grad()
        for each in self.activations[:1] if hook == "activation" else ():
            each.register_hook(torch.neg)
        self.unread += [logits] * (read in READS and self.step != 1)
        del logits
        self.read("at once")
        overflows = self.scaler.is_enabled() and self.step == 2
        self.scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        self.seen += [loss.detach(), *(each.grad for each in watched)]
        self.read("after the backward")

    def update(self):
        loop = self.parts["loop"]
        if loop == "closure":
            return self.optimizer.step(self.gradients)
        self.gradients()
        weights = [x for x in self.model.parameters() if x.grad is not None]
        if loop == "sam":
            ascents = [0.05 * x.grad for x in weights]
            torch._foreach_add_([x.data for x in weights], ascents)
            self.gradients()
            torch._foreach_sub_([x.data for x in weights], ascents)
        if loop in ("by hand", "through data"):
            for x in weights:
                descend(x) if loop == "by hand" else setattr(x, "data", x.data - 0.05 * x.grad)
        elif loop != "in hooks":
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.seen[-1] = None if self.step == 2 and loop == "scaler" else self.seen[-1]

    def read(self, *moments):
        while self.parts["when"] in moments and self.unread:
            self.seen.append(READS[self.parts["read"]](self.unread.pop()))

    def evaluate(self):
        how, weights = self.parts["evaluation"], self.model.state_dict()
        for name, x in self.average.items():
            x.lerp_(weights[name], 0.5) if x.is_floating_point() else None
        if how is None or self.step % 2:
            return
        self.swap(how)
        with torch.inference_mode() if how == "inference_mode" else torch.no_grad():
            loss, logits, _ = self.model.eval()(*self.batch())
        self.swap(how)
        self.model.train()
        self.seen += [loss, logits.argmax(-1), logits.sum(1)]

    @torch.no_grad()
    def swap(self, how):
        for name, x in self.model.named_parameters() if "ema" in how else ():
            average, self.average[name] = self.average[name], x.data.clone()
            x.copy_(average) if how == "ema" else setattr(x, "data", average)


@torch.no_grad()
def descend(weight):
    if weight.grad is not None:
        weight -= 0.05 * weight.grad


def compare(seed, compiler="eager"):
    """Return the cause if the line refused something that it cannot serve."""
    parts = parts_of(seed)
    wanted = Script(parts, seed).run()
    held = (x.untyped_storage() for x in census() if type(x) in (torch.Tensor, nn.Parameter))
    limit = sum({x._cdata: x.nbytes() for x in held}.values()) + (2 + parts["room"]) * LOGITS
    try:
        with compile_budget.enable(
            device_memory=limit, compiler=compiler, on_miss="warn", log_dir=None
        ):
            found = Script(parts, seed).run()
    except UsageError as error:
        # With room for eager's step there is nothing to refuse.
        if parts["room"] == max(PARTS["room"]) or "cannot be served" not in str(error):
            raise
        return str(error)
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6, equal_nan=True)
    return None


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("compile_budget").setLevel(logging.ERROR)
    outcomes = Counter()
    compare(0)
    gc.freeze()  # Collections would walk all that has been imported.
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            outcomes[compare(seed, *sys.argv[3:]) or "equal"] += 1
        except Exception:
            outcomes["failed"] += 1
            print(seed, parts_of(seed), traceback.format_exc(-3), sep="\n", flush=True)
    print(dict(outcomes))
    sys.exit(outcomes["failed"] > 0)
