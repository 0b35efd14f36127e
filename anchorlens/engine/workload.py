"""What to run and what to read, in a form that either route can carry out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.engine.changes import Change, first_touched
from anchorlens.engine.hooks import SITE_ORDER, PreparedEdit, prepare
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter, token_site
from anchorlens.models.adapters.sites import TOKEN_SITES
from anchorlens.readouts import Attention, LogitLens, Reading, Readout, ReadoutLike, as_readout
from anchorlens.tokens.batch import Batch, require

#: The name of a readout, and the index of a step or `None` for the untouched run.
ResultKey: TypeAlias = tuple[str, int | None]
#: What a route returns for some rows: a tensor for each layer that was read.
LayerResults: TypeAlias = dict[ResultKey, list[Tensor]]


class PlainRouteNeeded(Exception):
    """Some rows have turned out to need the model's ordinary forward pass at every layer."""


@dataclass(frozen=True)
class Step:
    """One edited run.

    Attributes:
        layers: The layers to edit, in order.
        edit: The index of its edit in `Workload.edits`.
        head: The one head to edit, if not all.
        read_layer: The one layer to read for readouts with a layer axis, if not all.
    """

    layers: tuple[int, ...]
    edit: int = 0
    head: int | None = None
    read_layer: int | None = None


@dataclass(frozen=True)
class BoundReadout:
    """A readout, with the site, layers and tokens that it reads in one model and batch.

    Attributes:
        attended: If it reads attention, the keys over which the pattern is summed.
        earlier: The other sites and layers at which its tokens' activations are kept for it.
    """

    readout: Readout
    site: str
    layers: tuple[int, ...]
    mask: Bool[Tensor, "batch pos"]
    memo: dict[Any, Any] = field(default_factory=dict)
    attended: Bool[Tensor, "batch pos"] | None = None
    earlier: Sequence[tuple[str, int]] = ()

    def layers_read(self, step: Step | None) -> tuple[int, ...]:
        """The layers that it reads in a step, or in the untouched run if there is no step."""
        if step is None or step.read_layer is None or not self.readout.per_layer:
            return self.layers
        return (step.read_layer,)


@dataclass(frozen=True)
class Workload:
    """Several runs of a model on one batch. Every readout is measured in each of them.

    Attributes:
        edits: The changes of each edit that a step may use.
        steps: The edited runs.
        untouched: Whether the run without a step is measured too.
        background: Changes that apply in every run, the untouched one included.
        is_donor: Whether the batch is run only to supply activations to an edit.
        on_device: Whether the results stay on the model's device. Otherwise they go to the CPU.
    """

    model: Adapter
    batch: Batch
    readouts: Mapping[str, BoundReadout]
    edits: Sequence[Sequence[Change]] = ()
    steps: Sequence[Step] = ()
    untouched: bool = True
    background: Sequence[Change] = ()
    is_donor: bool = False
    on_device: bool = False

    @classmethod
    def of(cls, model: Adapter, batch: Batch, readouts: Mapping[str, ReadoutLike]) -> "Workload":
        """Check a batch and some readouts, and describe the untouched run."""
        batch, bound = checked_batch(model, batch), {}
        if not readouts:
            raise AnchorlensError("There are no readouts to read.")
        for name, given in readouts.items():
            readout = as_readout(given)
            site, layers = readout.source(model)
            mask, attended = readout.tokens(batch).cpu(), readout.attended(batch)
            if site in TOKEN_SITES and attended is None:
                token_site(model, site, layers)
            earlier = readout.earlier(model)
            bound[name] = BoundReadout(readout, site, layers, mask, {}, attended, earlier)
        return cls(model, batch, bound)

    def with_edit(self, changes: Sequence[Change], layers: tuple[int, ...]) -> "Workload":
        """One edited run. The untouched run is kept only if a readout compares the two."""
        compares = any(bound.readout.compares for bound in self.readouts.values())
        return replace(self, edits=[changes], steps=[Step(layers)], untouched=compares)

    @cached_property
    def start(self) -> Int[Tensor, " batch"]:
        """The column of each row's first token. A token's position counts from there."""
        return first_column(self.batch)

    @cached_property
    def end(self) -> Int[Tensor, " batch"]:
        """The position after each row's last read token. Later tokens need not run."""
        read = torch.stack([bound.mask for bound in self.readouts.values()]).any(0)
        return read.shape[1] - read.flip(-1).int().argmax(-1) - self.start

    @cached_property
    def first_touched(self) -> Int[Tensor, "edit batch"]:
        """The position of the first token that each edit alters, or `end` if that comes sooner."""
        # Against a background edit, putting back the untouched value is itself a change.
        firsts = [first_touched(edit, self.batch, not self.background) for edit in self.edits]
        return torch.stack(firsts).minimum(self.end) if firsts else self.end[None][:0]

    @cached_property
    def path_layers(self) -> list[set[int]]:
        """For each edit, the layers at which its paths have hooks in every step."""
        return [{k for c in edit if c.path for k in c.path.layers} for edit in self.edits]

    def branch_start(self, step: Step) -> Int[Tensor, " batch"]:
        """The first token that a step has to run. It has none if it is above all receivers."""
        paths = [change.path for change in self.edits[step.edit]]
        alters = any(path is None or max(path.layers) >= step.layers[0] for path in paths)
        return self.first_touched[step.edit] if alters else self.end

    def first_layer(self, step: Step) -> int:
        """The first layer in which a step differs from the untouched run."""
        paths = [change.path for change in self.edits[step.edit]]
        if not paths or not all(paths):
            return step.layers[0]
        receives = min(layer for path in paths if path for _, layer in path.receivers)
        return max(step.layers[0], min(receives, self.last_layer(step)))

    def last_layer(self, step: Step | None) -> int:
        """The last layer that a step has to run, or that the untouched run does."""
        return max(bound.layers_read(step)[-1] for bound in self.readouts.values())

    def prepare(self, rows: Int[Tensor, " row"], steps: Sequence[int]) -> dict[int, PreparedEdit]:
        """Make the edits that some steps use ready for some rows."""
        used = {self.steps[step].edit for step in steps}
        return {edit: prepare(self.edits[edit], rows) for edit in used}

    def measure(
        self,
        bound: BoundReadout,
        rows: Int[Tensor, " row"],
        layer: int,
        values: Tensor,
        untouched: Callable[[], Tensor],
        earlier: Mapping[tuple[str, int], Tensor] | None = None,
    ) -> Tensor:
        """Apply a readout to its values. It is offered `untouched` only if that run is made."""
        known = values, self.batch, rows, bound.mask[rows], layer
        before = untouched if self.untouched else Reading.untouched
        reading = Reading(*known, before, bound.memo, earlier or {}, self.model, bound.site)
        return bound.readout.measure(reading)

    def delivered(self, measured: Tensor) -> Tensor:
        """A readout's result, on the device where its caller wants it."""
        return measured.to(self.model.device if self.on_device else "cpu")

    def check_edits_reach_readouts(self) -> None:
        """Refuse a workload whose effects would all be zero by construction."""
        if not self.steps or any(map(self._reaches, self.steps)):
            return
        problem = (
            "The edit cannot reach the readout: it comes after the tokens or the layers that "
            "are read, so every effect would be zero."
        )
        if any(step.read_layer is not None for step in self.steps):
            problem += (
                " A step reads one layer, and an edit reaches other tokens only through a later "
                "attention. Read a later layer, or edit several with window() or cumulative()."
            )
        raise AnchorlensError(problem)

    def _reaches(self, step: Step) -> bool:
        changes = self.edits[step.edit]
        return bool((first_touched(changes, self.batch) < self.end).any()) and any(
            _reaches(change, layer, bound, bound.layers_read(step)[-1])
            for change in changes
            for layer in set(step.layers) & set(change.layers)
            for bound in self.readouts.values()
        )


def _reaches(change: Change, layer: int, bound: BoundReadout, read_layer: int) -> bool:
    """Whether a change at one layer can alter what a readout finds at another."""
    if change.path:
        return any(
            _reaches(replace(change, site=site, path=None), later, bound, read_layer)
            for site, later in change.path.receivers
            if (later, SITE_ORDER.index(site)) > (layer, SITE_ORDER.index(change.site))
        )
    if layer != read_layer:
        return layer < read_layer
    if SITE_ORDER.index(change.site) > SITE_ORDER.index(bound.site):
        return False
    if not isinstance(bound.readout, Attention | LogitLens):
        return True
    # Within a layer, one token affects another only by its key and value, and a pattern does not
    # depend on the values.
    if change.site == "v":
        return bound.attended is None
    return change.site in ("resid_pre", "k") or bool((change.touched[:, :-1] & bound.mask).any())


def first_column(batch: Batch) -> Int[Tensor, " batch"]:
    """The column of each row's first token, which is not 0 if the row is padded on the left."""
    return batch.real.int().argmax(-1)


def checked_batch(model: Adapter, batch: Batch, new_tokens: int = 0) -> Batch:
    """Check that the model can take a batch, and return it on the CPU, where work is planned."""
    if not isinstance(batch, Batch):
        raise AnchorlensError(f"Expected a Batch, not a {type(batch).__name__}. See encode().")
    if not len(batch):
        raise AnchorlensError("The batch has no rows.")
    batch = batch.to("cpu")
    n_ctx, d_vocab, tokens = model.cfg.n_ctx, model.cfg.d_vocab, batch.tokens
    require(
        batch.lengths + new_tokens <= n_ctx,
        f"The text {'fills' if new_tokens else 'is longer than'} the context of {n_ctx} tokens",
    )
    known = ((tokens >= 0) & (tokens < d_vocab)) | ~batch.real
    require(known.all(-1), f"A token id is outside the model's vocabulary of {d_vocab}")
    return batch
