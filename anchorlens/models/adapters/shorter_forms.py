"""Computes three small functions of transformers in fewer operations, each a pass over memory.

They are the RMS norm, the rotation of queries and keys, and GPT-2's GELU. Most families have a copy
of Llama's code for the first two. Only such a copy is replaced, and the self-check runs with it so.
"""

from collections.abc import Callable, Collection
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from anchorlens.models.adapters.precision import HALF

_ROTATION = "apply_rotary_pos_emb"


def shorter_forms(modules: Collection[nn.Module]) -> dict[nn.Module, dict[str, Any]]:
    """For `overridden`: another `forward` for each module that has a shorter one."""
    kinds = set(map(type, modules))
    forms = {kind: form for kind in kinds if (form := _form_of(getattr(kind, "forward", None)))}
    found = (module for module in modules if type(module) in forms)
    return {
        module: {"forward": MethodType(forms[type(module)], module)}
        for module in found
        if "forward" not in vars(module)
    }


def _form_of(forward: Any) -> Callable[..., Any] | None:
    if (code := _code_of(forward)) is None:
        return None
    norm, gelu, *rotation = _originals()
    if code in (norm, gelu):
        return _rms_norm if code == norm else _gelu
    names = forward.__globals__
    if _ROTATION not in forward.__code__.co_names:
        return None
    if [_code_of(names.get(name)) for name in (_ROTATION, "rotate_half")] != rotation:
        return None
    # Attention's own code, in which only that name means another function.
    names = names | {_ROTATION: partial(_rotate, names[_ROTATION])}
    form = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    form.__kwdefaults__ = forward.__kwdefaults__
    return form


def _code_of(function: Any) -> tuple[Any, ...] | None:
    """What a function of transformers does. One that a user has put in its place has `None`."""
    if type(function) is not FunctionType:
        return None
    if not function.__globals__.get("__name__", "").startswith("transformers."):
        return None
    code = function.__code__
    # The first constant is the docstring, if there is one.
    constants = code.co_consts[isinstance(next(iter(code.co_consts), None), str | None) :]
    return code.co_code, code.co_names, constants, function.__defaults__


@cache
def _originals() -> list[Any]:
    from transformers.activations import NewGELUActivation
    from transformers.models.llama import modeling_llama as llama

    methods = llama.LlamaRMSNorm.forward, NewGELUActivation.forward
    functions = *methods, llama.apply_rotary_pos_emb, llama.rotate_half
    return [_code_of(function) or NotImplemented for function in functions]


def _rms_norm(norm: Any, hidden_states: Float[Tensor, "*token d"]) -> Float[Tensor, "*token d"]:
    x, weight = hidden_states, norm.weight
    if x.dtype is weight.dtype is torch.float32 and weight.ndim == 1:
        return torch.rms_norm(x, x.shape[-1:], weight, norm.variance_epsilon)
    # In half precision, transformers rounds before it multiplies by the weight.
    return weight * torch.rms_norm(x, x.shape[-1:], None, norm.variance_epsilon).to(x.dtype)


def _gelu(module: nn.Module, input: Float[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
    if input.dtype in HALF:  # transformers rounds after each of eight steps, and that shows.
        return type(module).forward(module, input)
    return functional.gelu(input, approximate="tanh")


def _rotate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Adds each half of `rotate_half(x) * sin` in place, and so never builds that tensor."""
    if kwargs or len(args) != 4 or torch.is_grad_enabled():
        return original(*args, **kwargs)
    *unrotated, cos, sin = args
    cos, (first_sin, second_sin), rotated = cos.unsqueeze(1), sin.unsqueeze(1).chunk(2, -1), []
    for x in unrotated:
        rotated.append(x * cos)
        (first, second), (new_first, new_second) = x.chunk(2, -1), rotated[-1].chunk(2, -1)
        new_first.addcmul_(second, first_sin, value=-1)
        new_second.addcmul_(first, second_sin)
    return tuple(rotated)
