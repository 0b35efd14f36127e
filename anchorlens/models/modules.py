"""Helpers for torch modules: what kind of model one is, its hooks, and changes to its weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

#: The name under which a wrapper of the bridge holds the transformers module.
WRAPPED = "_original_component"

#: A `HookedTransformer` (TransformerLens 3.9) or a `TransformerBridge`. No release has both types.
Model: TypeAlias = Any

#: The dicts in which torch keeps a module's hooks.
hooks_of = attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
_children_of = attrgetter("_modules")


def is_instance(value: Any, *class_names: str) -> bool:
    """`isinstance` by name, for classes that are optional or slow to import."""
    return not _class_names(type(value)).isdisjoint(class_names)  # type: ignore[arg-type]


@cache
def _class_names(kind: type) -> set[str]:
    return {parent.__name__ for parent in kind.__mro__}


def is_lens_model(model: Any) -> bool:
    """Whether this is a `TransformerBridge` or a `HookedTransformer`."""
    return is_instance(model, "TransformerBridge", "HookedTransformer")


def is_hf_model(model: Any) -> bool:
    """Whether this is a transformers or PEFT model."""
    kinds = ("PreTrainedModel", "PeftModel", "PeftMixedModel", "BaseTuner")
    return isinstance(model, nn.Module) and is_instance(unwrap(model), *kinds)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of `torch.compile` and of data parallelism."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrap(inner)


def all_submodules(*roots: nn.Module) -> set[nn.Module]:
    """Some modules and all that are inside them."""
    # `modules()` builds a name for each of thousands of modules, which slows short calls down.
    found, level = set(), set(roots)
    while level:
        found |= level
        children = filter(None, map(_children_of, level))
        level = set(chain.from_iterable(each.values() for each in children)) - found - {None}
    return found


def package_of(hook: Any) -> str:
    """The name of the top-level package that defines a hook."""
    function = hook.func if isinstance(hook, partial) else hook
    return (getattr(function, "__module__", None) or "").partition(".")[0]


@contextmanager
def overridden(methods: Mapping[nn.Module, Mapping[str, Any]]) -> Iterator[None]:
    """Replace methods or attributes of some modules inside this block."""
    # Through `vars`, because the bridge passes attribute writes on to the module that it wraps.
    places = [(vars(m), name, new) for m, named in methods.items() for name, new in named.items()]
    previous = [attributes.get(name) for attributes, name, _ in places]
    try:
        for attributes, name, new in places:
            attributes[name] = new
        yield
    finally:
        for (attributes, name, _), old in zip(places, previous, strict=True):
            if old is None:
                attributes.pop(name, None)
            else:
                attributes[name] = old


def weight_checksum(weight: Tensor) -> tuple[Any, ...]:
    """A value that changes whenever the tensor does.

    It reads every element, because a write to `.data` does not advance the version counter.
    """
    if weight.is_meta or not weight.numel():
        return weight.dtype, weight.device
    # Bit patterns are summed as integers, since a sum of floats would round small changes away.
    rows = weight.detach().reshape(len(weight) if weight.ndim > 1 else 1, -1)
    bits = rows.contiguous().view(torch.uint8)
    if bits.shape[1] % torch.int64.itemsize == bits.storage_offset() % torch.int64.itemsize == 0:
        bits = bits.view(torch.int64)
    # Each row and column has its own odd factor, so that a change of order shows too.
    sums = torch.cat([bits.sum(0), bits.sum(1)])
    total = int((sums * (2 * torch.arange(len(sums), device=sums.device) + 1)).sum())
    return weight.dtype, weight.device, 0 if weight.is_inference() else weight._version, total
