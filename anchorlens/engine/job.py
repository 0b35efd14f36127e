"""A description of work that either route can carry out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.edits import Change, Layout
from anchorlens.edits.base import Apply
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter, Hook, token_site
from anchorlens.models.adapter import HOOK_NAMES, TOKEN_SITES
from anchorlens.readouts import LOGITS, Reading, Readout
from anchorlens.tokens.batch import Batch

SITE_ORDER = [*HOOK_NAMES, LOGITS]


@dataclass(frozen=True)
class Step:
    """One edited run.

    Attributes:
        layers: The layers to edit, in order.
        edit: Which of the job's edits.
        head: The one head to edit, if not all.
        read_layer: The one layer to read, if not all that the readouts ask for.
    """

    layers: tuple[int, ...]
    edit: int = 0
    head: int | None = None
    read_layer: int | None = None


@dataclass(frozen=True)
class Tap:
    """A readout, with the site, layers and tokens that it reads."""

    readout: Readout
    site: str
    layers: tuple[int, ...]
    mask: Bool[Tensor, "batch pos"]
    memo: dict[Any, Any] = field(default_factory=dict)

    def layers_read(self, step: Step | None) -> tuple[int, ...]:
        """The layers read in a step, or with no step in the untouched run."""
        return self.layers if step is None or step.read_layer is None else (step.read_layer,)

    def rows_per_reading(self, batch_tokens: int) -> int:
        """How many rows' logits to hold at once. A function of the user's gets them unpacked."""
        counts = self.mask.sum(-1).float()
        packed = max(counts.mean(), counts.max() / 4)
        width = self.mask.shape[1] if self.readout.unpacks else float(packed)
        return max(1, int(batch_tokens / 8 / width))


@dataclass(frozen=True)
class Job:
    """Some steps, and perhaps the untouched run, each read by every tap.

    `background` is applied at `background_layers` in all of them, the untouched run included.
    """

    model: Adapter
    batch: Batch
    taps: Mapping[str, Tap]
    edits: Sequence[Sequence[Change]] = ()
    steps: Sequence[Step] = ()
    untouched: bool = True
    background: Sequence[Change] = ()
    background_layers: tuple[int, ...] = ()

    @cached_property
    def start(self) -> Int[Tensor, " batch"]:
        """The column of each row's first token. A token's position counts from there."""
        return self.batch.real.int().argmax(-1)

    @cached_property
    def end(self) -> Int[Tensor, " batch"]:
        """The position after each row's last read token. Later tokens need not run."""
        read = torch.stack([tap.mask for tap in self.taps.values()]).any(0)
        return read.shape[1] - read.flip(-1).int().argmax(-1) - self.start

    @cached_property
    def first_touched(self) -> Int[Tensor, "edit batch"]:
        """The position of the first token that each edit alters, or `end` if that comes sooner."""
        # Against a background edit, putting back the untouched value is itself a change.
        firsts = [first_touched(edit, self.batch, not self.background) for edit in self.edits]
        return torch.stack(firsts).minimum(self.end) if firsts else self.end[None][:0]

    def last_layer(self, step: Step | None) -> int:
        """The last layer that a step, or with no step the untouched run, has to run."""
        return max(tap.layers_read(step)[-1] for tap in self.taps.values())

    def reading(
        self,
        tap: Tap,
        rows: Int[Tensor, " row"],
        layer: int,
        values: Tensor,
        untouched: Callable[[], Tensor],
    ) -> Reading:
        """What a readout is given. `untouched` serves only if this job has an untouched run."""
        reading = Reading(values, self.batch, rows, tap.mask[rows], layer, memo=tap.memo)
        return replace(reading, untouched=untouched) if self.untouched else reading

    def prepare(self, rows: Tensor, steps: Iterable[int]) -> dict[int, list[tuple[str, Apply]]]:
        """For each edit that some steps use, its sites and hooks, ready for some rows."""
        used = {self.steps[step].edit for step in steps}
        return {edit: prepare(self.edits[edit], rows) for edit in used}

    def check_edits_reach_readouts(self) -> None:
        """Refuse a job whose effects would all be zero by construction."""
        if self.steps and not any(map(self._reaches, self.steps)):
            raise AnchorlensError(
                "The edit cannot reach the readout: it comes after the tokens or the layers that "
                "are read, so every effect would be zero."
            )

    def _reaches(self, step: Step) -> bool:
        edited = min(SITE_ORDER.index(change.site) for change in self.edits[step.edit])
        in_time = first_touched(self.edits[step.edit], self.batch) < self.end
        return bool(in_time.any()) and any(
            (step.layers[0], edited) <= (tap.layers_read(step)[-1], SITE_ORDER.index(tap.site))
            for tap in self.taps.values()
        )


def make_tap(model: Adapter, batch: Batch, readout: Readout) -> Tap:
    """Check a readout against a model and a batch."""
    site, layers = readout.source(model)
    if site in TOKEN_SITES:
        token_site(model, site, layers)
    return Tap(readout, site, layers, readout.tokens(batch).cpu())


def first_touched(
    changes: Iterable[Change], batch: Batch, skip_redundant: bool = False
) -> Int[Tensor, " batch"]:
    """The position of the first token that any change alters; the row's length if none does."""
    touched = torch.zeros_like(batch.real)
    for change in changes:
        skipped = change.redundant if skip_redundant else None
        touched |= change.touched[:, :-1] if skipped is None else change.touched[:, :-1] & ~skipped
    return ((touched.cumsum(-1) == 0) & batch.real).sum(-1)


SiteFunction: TypeAlias = tuple[str, Callable[[Tensor], Tensor | None]]


def prepare(changes: Iterable[Change], rows: Int[Tensor, " row"]) -> list[tuple[str, Apply]]:
    """The site and the hook of each change, ready for some rows."""
    return [(change.site, change.prepare(rows)) for change in changes]


def placed(applies: Iterable[tuple[str, Apply]], layout: Layout) -> list[SiteFunction]:
    """An edit's hooks, told where they are."""
    return [(site, partial(_apply_at, apply, layout)) for site, apply in applies]


def _apply_at(apply: Apply, layout: Layout, activation: Tensor) -> Tensor:
    return apply(activation, layout)


def layer_hooks(model: Adapter, layer: int, functions: Iterable[SiteFunction]) -> list[Hook]:
    """Hooks for one layer in the order of their sites. At one site they keep the order given."""
    ordered = sorted(functions, key=lambda pair: SITE_ORDER.index(pair[0]))
    return [hook for site, function in ordered for hook in model.hooks(site, layer, function)]


@contextmanager
def must_fire(model: Adapter, hooks: Sequence[Hook]) -> Iterator[None]:
    """Attach hooks for one pass. One that the pass never reaches is an error."""
    waiting = {name for name, _ in hooks}

    def noting(name: str, function: Callable[..., Any], activation: Tensor, hook: Any) -> Any:
        waiting.discard(name)
        return function(activation, hook)

    with model.attached((name, partial(noting, name, function)) for name, function in hooks):
        yield
    if waiting:
        raise AnchorlensError(
            f"This model never runs {min(waiting)}, so it cannot be read or edited."
        )


@dataclass
class Results:
    """What some rows gave: by tap, then by step (`None` for the untouched run), a value a layer."""

    values: dict[str, dict[int | None, list[Tensor]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )

    def add(self, tap: str, step: int | None, value: Tensor) -> None:
        """Record the next layer's value."""
        self.values[tap][step].append(value.cpu())

    def collect(self, job: Job) -> dict[tuple[str, int | None], Tensor]:
        """One tensor for each tap and step, with a layer axis where the readout has one."""
        return {
            (name, step): torch.stack(layers, 1) if job.taps[name].readout.per_layer else layers[0]
            for name, by_step in self.values.items()
            for step, layers in by_step.items()
        }
