"""Chooses between the packed route and the model's ordinary forward pass."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from math import ceil, isqrt
from typing import Any, Literal

import torch

from anchorlens.arguments import integer
from anchorlens.engine import cpu, selfcheck, settings
from anchorlens.engine.batching import free_memory
from anchorlens.errors import out_of_memory
from anchorlens.models import Adapter, Model, adapt, check_causal
from anchorlens.models.adapters.checks import own_cache_works, recurrent_layers, run_trials

# GPT-2's logits are around -100. There, two kernels' roundings move a log-probability by over 1e-4,
# so readouts leave its unembedding to the kernel that the model itself uses.
_LARGE_LOGIT = 25
# Rows are checked at a multiple of this length, so that slightly longer ones need no new check.
_LENGTH_STEP = 128
# An ordinary pass holds several copies of a layer's attention scores. We allow for eight, in fp32.
_BYTES_PER_SCORE = 32


@dataclass(frozen=True)
class Route:
    """How a model is run, and why. `route` returns one.

    Attributes:
        name: `engine` if only the tokens and layers that matter are run. `plain` if the model's
            ordinary forward pass is used.
        reason: Why, in words.

    Example:
        >>> al.route(model)
        Route(name='engine', reason="it matches the model's own forward pass")
    """

    name: Literal["engine", "plain"]
    reason: str
    large_logits: bool = field(default=False, repr=False, compare=False)
    fused: bool = field(default=False, repr=False, compare=False)


def route(model: Model, length: int | None = None) -> Route:
    """Find out how `read`, `sweep` and `generate` would run a model.

    It makes the checks that those would make on first use, so call it before you time them. The
    checks are made again if the model's dtype, device, configuration or modules change.

    Args:
        model: The model.
        length: The number of tokens in the longest row; by default 128.

    Returns:
        The route, with the reason for it.

    Raises:
        AnchorlensError: If the model's attention is not causal.

    Example:
        >>> al.route(model, length=20).name
        'engine'
    """
    adapter = adapt(model)
    with adapter.exclusive(), adapter.evaluating():
        run_trials(adapter)
        if length is None:
            length = min(_LENGTH_STEP, adapter.stable_length)
        return choose_route(adapter, integer(length, "length", least=1))


def choose_route(model: Adapter, length: int, checked_length: int | None = None) -> Route:
    """The route for rows of up to `length` tokens. The self-check may stop at a shorter length.

    It also tells `model` whether to fuse attention.
    """
    check_causal(model)
    if settings.current.get().route == "plain":
        return Route("plain", "it was asked for")
    if model.has_foreign_hooks():
        return Route("plain", "the model has other hooks, which may need to see whole rows")
    if length > model.stable_length:
        return Route("plain", f"positions are scaled by row length past {model.stable_length}")
    return _checked_route(model, checked_length or length)


def engine_without_hooks(model: Adapter, length: int) -> Route | None:
    """The packed route, if the model would take it at that length without the user's hooks.

    The plain route may then take shortcuts, and skip blocks and tokens that are as they were. This
    also tells `model` whether to fuse the attention that no hook is inside.
    """
    if settings.current.get().route == "plain" or length > model.stable_length:
        return None
    with model.without_foreign_hooks():
        return found if (found := _checked_route(model, length)).name == "engine" else None


def _checked_route(model: Adapter, needed: int) -> Route:
    by_length: dict[int, Route]
    by_length = model.findings.setdefault("routes", {}).setdefault(_cache_key(model), {})
    if (short := min(selfcheck.SHORT, model.stable_length)) not in by_length:
        by_length[short] = _check(model, short, fuse=True)
    if (first := by_length[short]).name == "plain":
        return first
    passed = [n for n, found in by_length.items() if n >= needed and found.name == "engine"]
    if (length := min(passed, default=_rounded_up(model, needed))) not in by_length:
        found = _check(model, min(length, _longest_that_fits(model)), first.fused)
        # Only the short check computes logits, so only its route knows whether they are large.
        by_length[length] = replace(found, large_logits=first.large_logits)
    # One failure counts at every length, since a batch and its shorter donor share an adapter.
    model.fused = all(found.fused for found in by_length.values())
    return by_length[length]


def _cache_key(model: Adapter) -> Hashable:
    """What the self-check's answer depends on, besides the dtype and device that key `findings`.

    The values of the weights are left out. Both routes use the same ones, and a training loop
    would otherwise be checked at every step.
    """
    modules = model.all_modules
    replaced = (m for m in modules if "forward" in m.__dict__)
    wrapped = getattr(model.model, "original_model", None)
    configs = [model.cfg] if wrapped is None else [model.cfg, wrapped.config.get_text_config()]
    return (
        frozenset(Counter(map(type, modules)).items()),
        frozenset((id(module), _code(module.forward)) for module in replaced),
        *map(_settings_of, configs),
        vars(model.model).get("compatibility_mode"),
        cpu.has_fast_products(model.device),
        torch.is_autocast_enabled("cuda" if model.device.type == "cuda" else "cpu"),
    )


def _code(function: Any) -> Any:
    """Identifies a function without holding on to it, which could keep the model alive."""
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))


def _settings_of(config: Any) -> str:
    plain = (int, float, str, list, dict)
    return repr([item for item in vars(config).items() if isinstance(item[1], plain)])


def _rounded_up(model: Adapter, length: int) -> int:
    """The length to check at. Past 512 tokens, it is at most a quarter more than is needed."""
    step = max(_LENGTH_STEP, 2 ** length.bit_length() // 8)
    return min(ceil(length / step) * step, model.stable_length)


def _longest_that_fits(model: Adapter) -> int:
    """The longest row that can be checked. With the model's own KV cache, any runs in parts."""
    longest = isqrt(free_memory(model.device) // (_BYTES_PER_SCORE * model.cfg.n_heads))
    if longest >= model.stable_length or own_cache_works(model):
        return model.stable_length
    return max(longest, selfcheck.SHORT + 1)


@torch.no_grad()
def _check(model: Adapter, length: int, fuse: bool) -> Route:
    if recurrent_layers(model):
        return Route("plain", "some of its layers keep a state that is not keys and values")
    try:
        logits, fused = selfcheck.compare_routes(model, length, fuse)
    except selfcheck.RouteMismatch as mismatch:
        return Route("plain", str(mismatch))
    except Exception as error:  # An unknown architecture can fail in any way.
        if out_of_memory(error):
            raise
        return Route("plain", f"its blocks cannot be run on their own ({error!r:.200})")
    large = logits is not None and bool(logits.abs().median() > _LARGE_LOGIT)
    return Route("engine", "it matches the model's own forward pass", large, fused)
