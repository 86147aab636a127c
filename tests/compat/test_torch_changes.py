"""A torch that has renamed something, or no longer calls one of our hooks, is never silent."""

import ast
import inspect
import pkgutil
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from support import COMPILERS, budgeted
from torch import nn
from torch._functorch import partitioners

from compile_budget import compat
from compile_budget.codegen import compilers
from compile_budget.compat import patches


def test_a_missing_private_name_names_the_supported_versions(monkeypatch):
    monkeypatch.delattr(torch._functorch.partitioners, "solve_min_cut")
    with pytest.raises(ImportError, match=r"solve_min_cut.*2\.11 to 2\.14"):
        compat.require_supported_torch()


def test_a_missing_name_that_is_imported(monkeypatch):
    monkeypatch.delattr(torch._inductor.utils, "get_donated_idxs")
    monkeypatch.delitem(sys.modules, "compile_budget.compat.private")
    with pytest.raises(ImportError, match=r"get_donated_idxs.*2\.11 to 2\.14"):
        compat.require_supported_torch()


def private_names_in(source):
    """The dotted names under torch with a private part. ATen's ops are a stable interface."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Import):
            names += [each.name for each in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
    private = re.compile(r"(torch|nn|fx|dist)(?!\.ops\.)(\.\w+)*\._[A-Za-z]")
    return [name for name in names if private.match(name)]


def test_only_compat_names_torchs_private_modules_and_functions():
    package = Path(compat.__file__).parents[1]
    found = {path: private_names_in(path.read_text()) for path in package.rglob("*.py")}
    assert {path.parent.name for path, names in found.items() if names} == {"compat"}


def declared_patches():
    values = (
        x if type(x) is tuple else [x] for name, x in vars(patches).items() if name != "PATCHES"
    )
    found = [x for each in values for x in each if isinstance(x, patches.Patch)]
    return [x for x in found if not x.owner.startswith(("bitsandbytes", "transformers"))]


@pytest.mark.parametrize("patch", declared_patches(), ids=lambda patch: patch.name)
def test_a_missing_name_that_we_replace(patch, monkeypatch):
    """Some are inherited from C++, and cannot be deleted."""
    resolve, missing = pkgutil.resolve_name, f"{patch.owner}.{patch.name}"

    def without_it(name):
        return resolve(name + "_gone" * (name.replace(":", ".") == missing))

    monkeypatch.setattr(pkgutil, "resolve_name", without_it)
    with pytest.raises(ImportError, match=missing):
        compat.require_supported_torch()


@pytest.mark.parametrize("name", ["_dynamo_source", "compile_subgraph_reason", "current_tx"])
def test_a_renamed_attribute(name, monkeypatch):
    source = inspect.getsource
    monkeypatch.setattr(inspect, "getsource", lambda module: source(module).replace(name, "new"))
    with pytest.raises(ImportError, match=name):
        compat.require_supported_torch()


def step(compiler="eager", budget=0):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.GELU())
    budgeted(model, budget, compiler)(torch.ones(4, 8)).sum().backward()


def bypass(patch, monkeypatch):
    replaced_by = patches.Patch.replaced_by
    monkeypatch.setattr(
        patches.Patch,
        "replaced_by",
        lambda self, new: nullcontext() if self == patch else replaced_by(self, new),
    )


def test_a_choice_that_is_made_without_us(monkeypatch):
    def as_if_inlined(*args, **kwargs):
        with torch._functorch.config.patch(activation_memory_budget=1):
            return partition(*args, **kwargs)

    partition = partitioners.min_cut_rematerialization_partition
    monkeypatch.setattr(partitioners, "min_cut_rematerialization_partition", as_if_inlined)
    bypass(patches.CHOOSE_SAVED, monkeypatch)
    with pytest.raises(Exception, match=r"needs a call of .*choose_saved_values_set"):
        step()


def test_a_cut_that_is_made_without_us(monkeypatch):
    bypass(patches.MINIMUM_CUT, monkeypatch)
    with pytest.raises(Exception, match=r"needs a call of .*minimum_cut"):
        step()


@pytest.mark.parametrize("compiler", COMPILERS)
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_a_partitioner_that_is_not_called(compiler, monkeypatch):
    stock = staticmethod(partitioners.min_cut_rematerialization_partition)
    monkeypatch.setattr(compilers._CompileResults, "partition", stock)
    with pytest.raises(Exception, match="needs a call of the partitioner"):
        step(compiler)


@pytest.mark.slow
def test_a_cache_that_does_not_ask_for_our_key(monkeypatch):
    bypass(patches.CACHE_KEY, monkeypatch)

    def twice():
        step("inductor")
        torch.compiler.reset()
        step("inductor")

    with pytest.raises(Exception, match=r"needs a call of .*autograd_cache_key"):
        twice()
