"""Planner graphs made without torch."""

import random

from compile_budget.planning import costs
from compile_budget.planning.graph import Kind, Op, Policy, Value
from compile_budget.planning.ordering import arrange


def random_graph(seed, size=8, fused=True):
    """A forward with branches and skips, and the backward that autograd would give it."""
    rng = random.Random(seed)
    ops, values = [], []

    def add(kind, reads, nbytes, policy, seconds=None):
        slowest = 2e-3 if kind is Kind.KERNEL else 1e-4
        seconds = rng.uniform(0.1, 1) * slowest if seconds is None else seconds
        values.append(Value(nbytes, policy))
        writes = (len(values) - 1,)
        ops.append(Op(kind, tuple(dict.fromkeys(reads)), writes, seconds, pure=seconds > 0))
        return len(values) - 1

    for index in range(size):
        reads = [index - 1] * (index > 0) + [
            rng.randrange(index) for _ in range(index > 1 and rng.random() < 0.4)
        ]
        kind = Kind.POINTWISE if fused and rng.random() < 0.4 else Kind.KERNEL
        policy = Policy.KEEP if rng.random() < 0.08 else Policy.FREE
        add(kind, reads, rng.choice([1, 1, 2, 3, 4]) << 20, policy)
    loss = add(Kind.KERNEL, [size - 1], 4, Policy.FREE)
    gradients = {loss: add(Kind.KERNEL, [loss], 4, Policy.KEEP, seconds=0)}

    returned = []
    for index in reversed(range(size + 1)):
        op = ops[index]
        if op.kind is Kind.KERNEL:
            returned.append(add(op.kind, [gradients[index], *op.reads], 1 << 16, Policy.KEEP))
        for source in op.reads:
            needs = [rng.choice([source, index])] * (rng.random() < 0.6)
            earlier = [gradients[source]] if source in gradients else []
            reads = [gradients[index], *needs, *earlier]
            gradients[source] = add(op.kind, reads, values[source].bytes, Policy.KEEP)
    ops.append(Op(Kind.KERNEL, (*returned, gradients[0]), (), pure=False))
    return arrange(ops, values, range(size + 1), range(size + 1, len(ops)), costs.CPU)


def graph_of_kernels(kernels):
    """From (reads, bytes, seconds) of each. The last gives the loss, and the backward is empty."""
    ops = [
        Op(Kind.KERNEL, tuple(dict.fromkeys(reads)), (index,), seconds)
        for index, (reads, _, seconds) in enumerate(kernels)
    ]
    count = len(ops)
    ops += [Op(Kind.KERNEL, (count - 1,), (count,), pure=False), Op(Kind.KERNEL, (count,), ())]
    values = [*(Value(size) for _, size, _ in kernels), Value(0, Policy.KEEP)]
    return arrange(ops, values, range(count), [count, count + 1], costs.CPU)


def dense_graph(seed, size, skips=0.25):
    """Layers in which an op reads about four values, of which a share comes from any layer."""
    rng, kernels, layer = random.Random(seed), [], range(0)
    while (start := len(kernels)) < size:
        for _ in range(round((size * 0.6) ** 0.5 * rng.uniform(0.25, 1.75)) or 1):
            sources = [layer] + [range(start) if rng.random() < skips else layer for _ in "12345"]
            reads = [rng.choice(each) for each in sources[: rng.randint(2, 6)] if each]
            kernels.append((reads, rng.randint(1, 100) << 16, rng.randint(1, 100) * 1e-4))
        layer = range(start, len(kernels))
    return graph_of_kernels([*kernels, (layer, 4, 1e-6)])
