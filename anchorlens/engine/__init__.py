"""Runs a model under edits, and computes only the tokens and layers that a result depends on.

1. A call becomes a `Workload`: a batch, its readouts, and the edited runs to make (`workload`).
   An edit arrives as a list of `Change`s (`changes`), so the engine knows no particular edit.
2. The workload gets a route (`routing`). The packed route is used if a self-check shows that it
   reproduces the model (`selfcheck`). Otherwise the model's own forward pass is used (`plain`).
3. The rows are split into micro-batches that fit in memory (`running`, `batching`).
4. On the packed route, each micro-batch becomes a prefix tree with a branch for each edited run,
   and goes through the model's blocks without padding (`packed`).
5. Beside a user's hook, a sweep takes the plain route up to it and is packed above (`handover`).

`generation` decodes on either route, and `cpu` holds all tuning for CPUs. To users, the packed
route is called "engine".

There are three context variables, one for each `with` block that users can open: `options`
(`settings`), `reuse` (`packed.kv_cache`) and `intervene` (`plain`). All else is passed explicitly.
"""

from anchorlens.engine.cpu import fast_products
from anchorlens.engine.generation.loop import generate
from anchorlens.engine.generation.prefill import remember
from anchorlens.engine.generation.result import Generation
from anchorlens.engine.packed.kv_cache import reuse
from anchorlens.engine.reading import backward, read
from anchorlens.engine.routing import Route, route
from anchorlens.engine.settings import options

__all__ = [
    "Generation",
    "Route",
    "backward",
    "fast_products",
    "generate",
    "options",
    "read",
    "remember",
    "reuse",
    "route",
]
