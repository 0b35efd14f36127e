"""Chooses between the engine and the model's ordinary forward pass."""

from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakKeyDictionary

import torch

from anchorlens.batch import Batch
from anchorlens.engine import settings
from anchorlens.engine.fast import FastRun
from anchorlens.engine.job import Job, make_tap
from anchorlens.engine.plain import PlainRun
from anchorlens.models import Adapter, Model, adapt
from anchorlens.readouts import Metric


@dataclass(frozen=True)
class Route:
    """How a model is run, and why."""

    name: Literal["engine", "plain"]
    reason: str
    large_logits: bool = field(default=False, repr=False, compare=False)


# GPT-2's logits are around -100. There, two kernels' roundings move a log-probability by over 1e-4,
# so readouts leave its unembedding to the kernel that the model itself uses.
_LARGE_LOGIT = 25

_verdicts: WeakKeyDictionary[Model, Route] = WeakKeyDictionary()


def route(model: Model) -> Route:
    """The route that `read`, `sweep` and `generate` take for a model as it now stands."""
    adapter = adapt(model)
    with adapter.evaluating():
        return choose(adapter, length=1)


def choose(model: Adapter, length: int) -> Route:
    """The route for rows of up to `length` tokens."""
    if settings.current.get().route == "plain":
        return Route("plain", "it was asked for")
    if model.has_foreign_hooks():
        return Route("plain", "the model has other hooks, which may need to see whole rows")
    if length > model.stable_length:
        return Route("plain", f"positions are scaled by row length past {model.stable_length}")
    if model.model not in _verdicts:
        _verdicts[model.model] = _compare(model)
    return _verdicts[model.model]


@torch.no_grad()
def _compare(model: Adapter) -> Route:
    """Run two rows with a shared prefix, long enough to fill two tiles, both ways."""
    samples = ([11, 262, *range(300, 308)], [11, 262, *range(400, 410)])
    ids = [[token % model.cfg.d_vocab for token in row] for row in samples]
    batch = Batch.from_rows([row[: model.cfg.n_ctx] for row in ids], {})
    logits = Metric(lambda logits, _: logits)
    job = Job(model, batch, {"": make_tap(model, batch, logits)})
    rows = torch.arange(len(batch))
    expected = PlainRun(job, rows, [])(lambda _: None).collect(job)["", None]
    try:
        found = FastRun(job, rows, [], 64, None)(lambda _: None).collect(job)["", None]
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except (
        Exception
    ) as error:  # An unknown architecture can fail in any way; the plain route works.
        return Route("plain", f"its blocks cannot be run on their own ({error!r})")
    error_ratio = float((found - expected).norm() / expected.norm())
    if not error_ratio <= max(1e-4, 8 * torch.finfo(model.embedding.dtype).eps):
        return Route("plain", f"the engine's logits differ from the model's by {error_ratio:.0e}")
    large = bool(expected.abs().median() > _LARGE_LOGIT)
    return Route("engine", "its logits match the model's own forward pass", large)
