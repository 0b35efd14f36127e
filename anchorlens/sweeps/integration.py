"""Integrated gradients, as an estimate of a sweep.

A cell of a sweep is one edit at one step. Its effect is the integral of the readout's slope while
its activations move from their untouched values to their edited ones. A path for each cell would
cost more than the sweep, and one path for all cells measures what each adds to the others. So:

1. Cells that should disturb each other little are put on one path (`_plan`).
2. A forward pass records each edited activation, and the difference that the edit makes to it.
3. At a point of a path, all its activations are moved by that share of their differences. A
   backward pass gives the slope of each.
4. A cell's estimate is the sum of its layers' slopes, averaged over the points of its path.

With one cell on a path, this converges to the sweep as the points increase.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product
from operator import or_

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens import ops
from anchorlens.engine import Route, settings
from anchorlens.engine.batching import MicroBatches, budget_with_gradients
from anchorlens.engine.changes import Change
from anchorlens.engine.gradients import require_no_nan
from anchorlens.engine.hooks import SITE_ORDER, PreparedEdit, prepare
from anchorlens.engine.layout import Layout
from anchorlens.engine.packed.prefix_tree import sort_by_prefix
from anchorlens.engine.packed.run import PackedRun
from anchorlens.engine.plain import plain_microbatches, run_plain
from anchorlens.engine.routing import choose_route
from anchorlens.engine.running import ready_to_run
from anchorlens.engine.workload import Step, Workload
from anchorlens.errors import AnchorlensError
from anchorlens.models.adapters.sites import EDGE_SITES
from anchorlens.readouts.base import UntouchedRunNeeded
from anchorlens.sweeps import gates
from anchorlens.sweeps.sweeping import SweepSetup


@dataclass(frozen=True)
class _Path:
    """The edits and the steps of the schedule, by index, whose cells move together."""

    edits: list[int]
    steps: list[int]


def integrate(
    setup: SweepSetup, n_points: int
) -> tuple[Float[Tensor, " example"], Float[Tensor, "example edit step head"], Route]:
    """The untouched readout, the estimated effect of each cell, and the route that gave them."""
    workload, model = setup.workload, setup.workload.model
    replace(workload, steps=setup.steps()).check_edits_reach_readouts()
    untouched = torch.empty(len(workload.batch))
    effect = torch.empty(len(workload.batch), *setup.shape)
    with ready_to_run(model, gradients=True):
        route = choose_route(model, int(workload.batch.lengths.max()))
        paths = _Paths(setup, n_points, route)
        with settings.progress_bar("Integrating", len(workload.batch)) as bar:
            for rows, found in paths.results():
                untouched[rows], effect[rows] = found
                bar.update(len(rows))
    return untouched, effect, route


def _plan(edits: Sequence[Sequence[Change]], layers: Sequence[tuple[int, ...]]) -> list[_Path]:
    """The paths, which between them hold each cell once.

    Setting a token's residual stream undoes what was done to it at earlier layers, so all steps of
    such an edit share a path. It changes the whole token, though, so no other edit can join it.
    """
    residual = [e for e, changes in enumerate(edits) if all(map(gates.is_residual, changes))]
    others = {e: _touched(changes) for e, changes in enumerate(edits) if e not in residual}
    shared = product(_disjoint_edits(others), _neighbouring_steps(layers))
    return [_Path([e], list(range(len(layers)))) for e in residual] + [_Path(*p) for p in shared]


def _neighbouring_steps(layers: Sequence[tuple[int, ...]]) -> list[list[int]]:
    """Steps that start in layer 0, in 1 or 2, in 3 to 6 and so on, if they are of similar width.

    A block changes the residual stream less the more blocks have written to it, so later steps
    disturb each other less. The groups double in size, and 32 layers need only six.
    """
    groups: dict[tuple[int, int], list[int]] = {}
    for step, edited in enumerate(layers):
        groups.setdefault(((edited[0] + 1).bit_length(), len(edited).bit_length()), []).append(step)
    return list(groups.values())


def _disjoint_edits(touched: dict[int, Bool[Tensor, "batch column"]]) -> list[list[int]]:
    """Groups of edits that share no token, since a token can move in only one direction."""
    groups: list[list[int]] = []
    for edit, tokens in touched.items():
        free = (g for g in groups if not any((touched[i] & tokens)[:, :-1].any() for i in g))
        if (group := next(free, None)) is None:
            groups.append([edit])
        else:
            group.append(edit)
    return groups


def _touched(changes: Sequence[Change]) -> Bool[Tensor, "batch column"]:
    return reduce(or_, (change.touched for change in changes))


def _merged(changes: Sequence[Change]) -> Change:
    """One change with the site, layers and tokens of several."""
    altered = (c.touched[:, :-1] & (True if c.redundant is None else ~c.redundant) for c in changes)
    layers = tuple(sorted({layer for change in changes for layer in change.layers}))
    touched, redundant = _touched(changes), ~reduce(or_, altered)
    return replace(changes[0], layers=layers, touched=touched, redundant=redundant)


class _MovingEdit:
    """One edit, which can be applied in part to the rows of the current micro-batch.

    Attributes:
        sites: For each site, a change with all the layers and tokens that the edit has there.
        recorded: For each site and layer, the tokens' untouched activations and their differences.
    """

    def __init__(self, changes: Sequence[Change]) -> None:
        self.changes = changes
        sites = sorted({change.site for change in changes}, key=SITE_ORDER.index)
        self.sites = {site: _merged([c for c in changes if c.site == site]) for site in sites}
        self.recorded: dict[tuple[str, int], Float[Tensor, "2 token ..."]] = {}

    def start(self, rows: Int[Tensor, " row"]) -> None:
        """Fetch what some rows need. All paths share it, so their donors run only once."""
        self.recorded, self.rows = {}, rows.sort().values
        self.prepared: PreparedEdit = prepare(self.changes, rows)

    def recording(self) -> list[Change]:
        """Changes that alter nothing, and fill `recorded`."""
        return [
            replace(change, prepare=lambda _, site=site: partial(self._record, site))  # type: ignore[misc]
            for site, change in self.sites.items()
            if site not in EDGE_SITES
        ]

    def moving(self, steps: Sequence[tuple[int, ...]], share: "_Share") -> list[Change]:
        """Changes that apply a share of the edit, at all the layers of some steps."""
        changes = []
        for site, change in self.sites.items():
            if site in EDGE_SITES:
                changes += self._moving_edges(change, share)
            else:
                held = {layer: self._held(steps, site, layer) for layer in change.layers}
                move = partial(self._move_tokens, site, held, share)
                changes.append(replace(change, prepare=lambda _, move=move: move))  # type: ignore[misc]
        return changes

    def _held(self, steps: Sequence[tuple[int, ...]], site: str, layer: int) -> float:
        """Of the steps that edit something earlier, the share that also edit here.

        In a window, a later patch overwrites what an earlier one caused. In a step of one layer,
        the effect passes through the layers of the other steps on its path.
        """
        here = layer, SITE_ORDER.index(site)
        places = [(k, SITE_ORDER.index(s)) for s, c in self.sites.items() for k in c.layers]
        begun = [step for step in steps if any(p < here and p[0] in step for p in places)]
        return sum(layer in step for step in begun) / max(len(begun), 1)

    def _apply(self, site: str, x: Tensor, at: Layout) -> Tensor:
        for edited_site, apply in self.prepared[at.layer]:
            x = apply(x, at) if edited_site == site else x
        return x

    def _slots(self, site: str, at: Layout) -> tuple[Bool[Tensor, "sequence query"], Tensor, int]:
        """A layout's edited tokens, their places in `recorded`, and how many places there are."""
        touched = self.sites[site].touched
        tokens, ours = at.tokens(touched), touched[self.rows]
        places = ours.flatten().cumsum(0).view_as(ours) - 1
        row = torch.searchsorted(self.rows, at.row[tokens])
        return tokens, places[row, at.column[tokens]], int(ours.sum())

    def _record(self, site: str, x: Tensor, at: Layout) -> Tensor:
        tokens, slots, n_slots = self._slots(site, at)
        if (site, at.layer) not in self.recorded:
            self.recorded[site, at.layer] = x.new_zeros(2, n_slots, *x.shape[2:]).float()
        before, after = x[tokens].float(), self._apply(site, x, at)[tokens].float()
        self.recorded[site, at.layer][:, slots] = torch.stack([before, after - before])
        return x

    def _move_tokens(
        self, site: str, held: dict[int, float], share: "_Share", x: Tensor, at: Layout
    ) -> Tensor:
        tokens, slots, _ = self._slots(site, at)
        if not len(slots):
            return x
        untouched, difference = self.recorded[site, at.layer][:, slots]
        # This has the untouched value, whatever other cells did to it, but lets gradients pass.
        start = untouched + (x[tokens] - x[tokens].detach())
        if held[at.layer]:
            # From here, the whole difference leads to just what the edit makes of `x`.
            start = start.lerp(self._apply(site, x, at)[tokens] - difference, held[at.layer])
        weight = gates.spread(share.of(self, at), site, x)[tokens]
        return ops.replace(x, tokens, start + weight * difference)

    def _moving_edges(self, change: Change, share: "_Share") -> list[Change]:
        """Edits to attention depend on the pattern that they find, so nothing is recorded."""
        pending: list[Tensor] = []

        def find_difference(x: Tensor, at: Layout) -> Tensor:
            pending.append(gates.difference(change.site, x, self._apply(change.site, x, at)))
            return x

        def add_share(x: Tensor, at: Layout) -> Tensor:
            return x + gates.spread(share.of(self, at), change.site, x) * pending.pop().to(x)

        return [
            replace(change, prepare=lambda _: find_difference),
            replace(change, site=gates.gated_site(change.site), prepare=lambda _: add_share),
        ]


class _Share:
    """How much of one edit applies on one path: a value for each row, layer and head."""

    value: Float[Tensor, "row layer head"]

    def of(self, edit: _MovingEdit, at: Layout) -> Float[Tensor, "sequence query head"]:
        return self.value[torch.searchsorted(edit.rows, at.row.contiguous()), at.layer]


class _Paths:
    """Runs the paths of a sweep on one micro-batch after another."""

    def __init__(self, setup: SweepSetup, n_points: int, route: Route) -> None:
        self.setup, self.n_points, self.route = setup, n_points, route
        workload = replace(setup.workload, untouched=False)
        # The tokens of all paths in a micro-batch, as a multiple of `batch_tokens`. It is twice
        # the usual, so that the donors and the recording pass still get enough rows.
        self.budget = 2 * budget_with_gradients(workload.model)
        self.edits = [_MovingEdit(changes) for changes in workload.edits]
        self.paths = _plan(workload.edits, setup.layers)
        self.shares = [{edit: _Share() for edit in path.edits} for path in self.paths]

        recording = [change for edit in self.edits for change in edit.recording()]
        all_layers = tuple(range(workload.model.n_layers))
        self.recording = workload.with_edit(recording, all_layers)
        moving, steps = [], []
        for index, (path, shares) in enumerate(zip(self.paths, self.shares, strict=True)):
            layers = [setup.layers[step] for step in path.steps]
            moving.append([c for e in shares for c in self.edits[e].moving(layers, shares[e])])
            steps.append(Step(tuple(sorted(set().union(*layers))), index))
        self.moving = replace(workload, edits=moving, steps=steps)

    def results(self) -> Iterator[tuple[Int[Tensor, " row"], tuple[Tensor, Tensor]]]:
        """The rows of each micro-batch, and what `run` gives for them on the route they need."""
        model = self.moving.model
        left: list[Tensor] = []
        yield from self.microbatches().run_or_defer(self.run, model, left)
        if left:
            plain = _Paths(self.setup, self.n_points, replace(self.route, name="plain"))
            yield from plain.microbatches().of(torch.cat(left)).run(plain.run, model)

    def microbatches(self) -> MicroBatches:
        workload = self.moving
        if self.route.name == "plain":
            return plain_microbatches(workload.model, workload.batch, gradients=True)
        tokens = (workload.end - workload.first_touched).sum(0)
        return MicroBatches(sort_by_prefix(workload.batch)[0], tokens, self.budget)

    def run(
        self, rows: Int[Tensor, " row"], batch_tokens: int
    ) -> tuple[Float[Tensor, " row"], Float[Tensor, "row edit step head"]]:
        """The untouched readout of some rows, and their estimated effects."""
        with torch.no_grad():
            for moving in self.edits:
                moving.start(rows)
            untouched = self._readouts(self.recording, rows, range(1), batch_tokens)[0]
        effect = torch.zeros(len(rows), *self.setup.shape)
        differentiable = False
        for paths, point in product(self._together(rows, batch_tokens), range(self.n_points)):
            # The midpoint rule: even one point is exact where the readout is quadratic.
            slopes = self._slopes(paths, (point + 0.5) / self.n_points, rows, batch_tokens)
            differentiable |= bool(slopes)
            for (path, edit), slope in slopes.items():
                for step in self.paths[path].steps:
                    effect[:, edit, step] += slope[:, list(self.setup.layers[step])].sum(1)
        # Rows that no edit reaches have no gradient, and need none.
        if not differentiable and (self.moving.first_touched < self.moving.end)[:, rows].any():
            raise AnchorlensError(
                "No gradient flows from the readout to the edit. It must be differentiable."
            )
        return untouched, effect[rows.argsort().argsort()] / self.n_points

    def _together(self, rows: Int[Tensor, " row"], batch_tokens: int) -> list[range]:
        """The paths of each backward pass. On the engine, as many as fit share a prefix tree."""
        tokens = (self.moving.end[rows] - self.moving.first_touched[:, rows]).sum(1)
        paths, size = range(len(self.paths)), 1
        if self.route.name != "plain":
            # Micro-batches may go a little over the budget, which is no reason to split them.
            size = max(1, int(2 * self.budget * batch_tokens / tokens.max().clamp(min=1)))
        return [paths[start : start + size] for start in paths[::size]]

    def _slopes(
        self, paths: range, point: float, rows: Int[Tensor, " row"], batch_tokens: int
    ) -> dict[tuple[int, int], Float[Tensor, "row layer head"]]:
        """By path and edit, the readout's slope at a point, for the rows in ascending order."""
        shares = {(p, edit): share for p in paths for edit, share in self.shares[p].items()}
        shape = len(rows), self.moving.model.n_layers, len(self.setup.heads)
        for share in shares.values():
            share.value = torch.full(shape, point, requires_grad=True)
        total = gates.total(self._readouts(self.moving, rows, paths, batch_tokens))
        if not total.requires_grad:
            return {}
        values = [share.value for share in shares.values()]
        slopes = torch.autograd.grad(total, values, materialize_grads=True)
        if self.route.name == "engine":
            require_no_nan(slopes)
        return dict(zip(shares, slopes, strict=True))

    def _readouts(
        self, workload: Workload, rows: Int[Tensor, " row"], steps: range, batch_tokens: int
    ) -> list[Tensor]:
        """The readout of some rows in each of some steps."""
        try:
            if self.route.name == "plain":
                results = run_plain(workload, rows, steps, lambda _: None)
            else:
                packed = PackedRun(workload, rows, steps, batch_tokens)
                results = packed.run_unless_nan(lambda _: None, self.route.large_logits)
        except UntouchedRunNeeded:
            return self._readouts(replace(workload, untouched=True), rows, steps, batch_tokens)
        return [results["", step][0] for step in steps]
