"""Find the blocks of a model: the parts that it repeats, and that are planned one by one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_ALIKE = 1.1  # Layers of one list differ by less, as when only the first has a position bias.
# Blocks with less than this share of the weights would leave most of the memory unplanned.
_MOST_OF_THE_MODEL = 1 / 4


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return them by name, in order. A model with no repeated part has none."""
    repeated = [*_blocks_in(model)]
    blocks = {*map(id, [*repeated, *_parts_alike(model, repeated)])}
    found = {name: each for name, each in model.named_modules() if id(each) in blocks}
    inside = {id(x): x.numel() for block in found.values() for x in block.parameters()}
    # The two largest of the others may be an embedding and a head.
    others = sorted(x.numel() for x in model.parameters() if id(x) not in inside)[:-2]
    total = sum(inside.values())
    return found if total >= _MOST_OF_THE_MODEL * (total + sum(others)) else {}


def _blocks_in(parent: nn.Module) -> Iterator[nn.Module]:
    children = [child for child in parent.children() if _weights(child)]
    classes = Counter(map(type, children))
    for child in children:
        is_member = isinstance(parent, _CONTAINERS) and _is_composite(child)
        if is_member and not _is_a_stage(child, children):
            yield child
        elif inner := [*_blocks_in(child)]:
            yield from inner
        elif _is_composite(child) and classes[type(child)] > 1 and not _is_an_adapter(child):
            yield child  # such as the levels of a U-Net, each under a name of its own


def _parts_alike(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Return what the blocks contain and the model uses outside them too, as a final norm."""
    inside = {id(x): type(x) for block in blocks for x in block.modules()}
    classes = {*inside.values()}
    leaves = (x for x in model.modules() if id(x) not in inside and not [*x.children()])
    return [x for x in leaves if type(x) in classes and _weights(x) and _is_composite(x)]


def _is_composite(module: nn.Module) -> bool:
    """Whether it can be called, and is more than one of torch's own layers."""
    if isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)):
        return False
    is_torchs = type(module).__module__.startswith("torch.")
    has_children = any(name != "parametrizations" for name, _ in module.named_children())
    return (has_children or not is_torchs) and not _is_an_adapter(module)


def _is_an_adapter(module: nn.Module) -> bool:
    """Whether it stands in for one layer, as those of peft and of quantization libraries do."""
    return isinstance(module, nn.Linear) or isinstance(
        getattr(module, "base_layer", None), nn.Module
    )


def _is_a_stage(module: nn.Module, siblings: list[nn.Module]) -> bool:
    """A stage groups the blocks of one resolution. A layer with a list inside recurs as it is."""
    lists = [x for x in (module, *module.children()) if isinstance(x, _CONTAINERS)]
    members = ([child for child in each.children() if _weights(child)] for each in lists)
    if not any(own and all(map(_is_composite, own)) for own in members):
        return False
    size = _weights(module)
    alike = (_weights(x) for x in siblings if x is not module and type(x) is type(module))
    return isinstance(module, _CONTAINERS) or not any(
        size / _ALIKE <= x <= size * _ALIKE for x in alike
    )


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def kind_of(block: nn.Module) -> Hashable:
    """Return what blocks that can share compiled code have in common. Dynamo checks the rest."""
    weights = ((name, tuple(x.shape), x.dtype, x.device) for name, x in block.named_parameters())
    return type(block).__name__, *weights
