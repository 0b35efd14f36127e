"""Chooses between the engine and the model's ordinary forward pass."""

from dataclasses import dataclass, field
from math import ceil, isqrt
from typing import Literal

import psutil
import torch

from anchorlens.arguments import integer
from anchorlens.engine import selfcheck, settings
from anchorlens.errors import out_of_memory
from anchorlens.models import Adapter, Model, adapt, check_causal
from anchorlens.models.support import other_mixers, run_trials


@dataclass(frozen=True)
class Route:
    """How a model is run, and why."""

    name: Literal["engine", "plain"]
    reason: str
    large_logits: bool = field(default=False, repr=False, compare=False)


# GPT-2's logits are around -100. There, two kernels' roundings move a log-probability by over 1e-4,
# so readouts leave its unembedding to the kernel that the model itself uses.
_LARGE_LOGIT = 25
# Rows are checked at a multiple of this length.
_LENGTH_STEP = 128


def route(model: Model, length: int | None = None) -> Route:
    """The route that `read`, `sweep` and `generate` take for a model as it now stands.

    It makes the checks that those would make on first use, so call it before you time them.

    Args:
        model: The model.
        length: The number of tokens in the longest row; by default 128.
    """
    adapter = adapt(model)
    with adapter.exclusive(), adapter.evaluating():
        run_trials(adapter)
        usual = min(_LENGTH_STEP, adapter.stable_length)
        return choose(adapter, usual if length is None else integer(length, "length", least=1))


def choose(model: Adapter, length: int, checked_length: int | None = None) -> Route:
    """The route for rows of up to `length` tokens. The self-check may stop at a shorter length."""
    check_causal(model)
    if settings.current.get().route == "plain":
        return Route("plain", "it was asked for")
    if model.has_foreign_hooks():
        return Route("plain", "the model has other hooks, which may need to see whole rows")
    if length > model.stable_length:
        return Route("plain", f"positions are scaled by row length past {model.stable_length}")
    verdicts: dict[int, Route] = model.findings.setdefault("routes", {})
    short, needed = min(selfcheck.SHORT, model.stable_length), checked_length or length
    if short not in verdicts:
        verdicts[short] = _check(model, short)
    passed = [n for n, verdict in verdicts.items() if verdict.name == "engine"]
    if not passed or needed <= max(passed):
        return verdicts[short]
    if (rounded := _rounded_up(model, needed)) not in verdicts:
        verdicts[rounded] = _check(model, min(rounded, _longest_that_fits(model)))
    return verdicts[short if verdicts[rounded].name == "engine" else rounded]


def _rounded_up(model: Adapter, length: int) -> int:
    """So that slightly longer rows need no new check: by a quarter at most, past 512 tokens."""
    step = max(_LENGTH_STEP, 2 ** length.bit_length() // 8)
    return min(ceil(length / step) * step, model.stable_length)


def _longest_that_fits(model: Adapter) -> int:
    """An ordinary pass holds a few copies of a layer's attention, which the engine never does."""
    on_cuda = model.device.type == "cuda"
    free = (
        torch.cuda.mem_get_info(model.device)[0] if on_cuda else psutil.virtual_memory().available
    )
    return max(isqrt(free // (32 * model.cfg.n_heads)), selfcheck.SHORT + 1)


@torch.no_grad()
def _check(model: Adapter, length: int) -> Route:
    if other_mixers(model):
        return Route("plain", "some of its layers keep a state that is not keys and values")
    try:
        logits = selfcheck.compare(model, length)
    except selfcheck.Mismatch as mismatch:
        return Route("plain", str(mismatch))
    except Exception as error:  # An unknown architecture can fail in any way.
        if out_of_memory(error):
            raise
        return Route("plain", f"its blocks cannot be run on their own ({error!r:.200})")
    large = logits is not None and bool(logits.abs().median() > _LARGE_LOGIT)
    return Route("engine", "it matches the model's own forward pass", large)
