"""Find the blocks of a model: the parts that it repeats, and that are planned one by one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
# Siblings whose parameter counts are within this ratio count as the same layer. Layers of one list
# differ by less, as when only the first has a position bias. Groups of other widths differ by more.
_MAX_SIBLING_SIZE_RATIO = 1.1
# Blocks with less than this share of the parameters would leave most of the memory unplanned, so
# the model counts as having none. A higher share would have more models compiled whole.
_MIN_PARAMETER_SHARE = 1 / 4


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model's blocks by name, in order. A model with no repeated part has none."""
    repeated = [*_blocks_in(model)]
    blocks = {*map(id, [*repeated, *_leaves_like_block_parts(model, repeated)])}
    found = {name: each for name, each in model.named_modules() if id(each) in blocks}
    inside = {id(x): x.numel() for block in found.values() for x in block.parameters()}
    # Leave out the two largest other parameters, which may be an embedding and a head.
    others = sorted(x.numel() for x in model.parameters() if id(x) not in inside)[:-2]
    total = sum(inside.values())
    return found if total >= _MIN_PARAMETER_SHARE * (total + sum(others)) else {}


def _blocks_in(parent: nn.Module) -> Iterator[nn.Module]:
    """Yield the composite members of containers, and composite siblings that share a class."""
    children = [child for child in parent.children() if _parameter_count(child)]
    classes = Counter(map(type, children))
    for child in children:
        is_member = isinstance(parent, _CONTAINERS) and _is_composite(child)
        if is_member and not _is_a_block_group(child, children):
            yield child
        elif inner := [*_blocks_in(child)]:
            yield from inner
        elif _is_composite(child) and classes[type(child)] > 1 and not _is_an_adapter(child):
            yield child  # such as the levels of a U-Net, each under a name of its own


def _leaves_like_block_parts(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Return the leaves outside the blocks whose class also occurs inside, such as a final norm."""
    inside = {id(x): type(x) for block in blocks for x in block.modules()}
    classes = {*inside.values()}
    leaves = (x for x in model.modules() if id(x) not in inside and not [*x.children()])
    return [x for x in leaves if type(x) in classes and _parameter_count(x) and _is_composite(x)]


def _is_composite(module: nn.Module) -> bool:
    """Return whether the module can be called, and is more than one of torch's own layers."""
    if isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)):
        return False
    is_allocator_oom = type(module).__module__.startswith("torch.")
    has_children = any(name != "parametrizations" for name, _ in module.named_children())
    return (has_children or not is_allocator_oom) and not _is_an_adapter(module)


def _is_an_adapter(module: nn.Module) -> bool:
    """Return whether the module stands in for one layer, as peft's and quantized ones do."""
    return isinstance(module, nn.Linear) or isinstance(
        getattr(module, "base_layer", None), nn.Module
    )


def _is_a_block_group(module: nn.Module, siblings: list[nn.Module]) -> bool:
    """Return whether the module only groups blocks, as one resolution of a vision model does.

    A layer that has a list inside is told apart by its siblings of the same class and size.
    """
    lists = [x for x in (module, *module.children()) if isinstance(x, _CONTAINERS)]
    members = ([child for child in each.children() if _parameter_count(child)] for each in lists)
    if not any(own and all(map(_is_composite, own)) for own in members):
        return False
    size = _parameter_count(module)
    alike = (_parameter_count(x) for x in siblings if x is not module and type(x) is type(module))
    return isinstance(module, _CONTAINERS) or not any(
        size / _MAX_SIBLING_SIZE_RATIO <= x <= size * _MAX_SIBLING_SIZE_RATIO for x in alike
    )


def _parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def kind_of(block: nn.Module) -> Hashable:
    """Return a key that is equal for blocks that can share code. Dynamo checks the rest."""
    weights = ((name, tuple(x.shape), x.dtype, x.device) for name, x in block.named_parameters())
    return type(block).__name__, *weights
