"""TransformerLens's own edge attribution and path patching, in the form of our results."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from benchmarks.greater_than import GreaterThan


def edge_scores(
    model: Any, task: GreaterThan, edges: list[tuple[str, str]]
) -> Float[Tensor, " edge"]:
    """It scores one pair of prompts at a time, and each position apart."""
    from transformer_lens.tools.analysis.attribution_patching import (
        EdgeAttributionConfig,
        attribution_patch,
    )

    totals: dict[tuple[str, str], float] = defaultdict(float)
    config = EdgeAttributionConfig(granularity="edge")
    for row in torch.arange(len(task.clean))[:, None]:
        own, donor = (b[row].keep("all").tokens for b in (task.clean, task.corrupted))
        # It takes the gradient in the second run, and the difference towards the first.
        with torch.enable_grad():
            found = attribution_patch(model, donor, own, partial(_metric, task, row), config)
        for (sender, receiver), score in found.edge_scores.items():
            totals[_name(sender), _name(receiver)] += score / len(task.clean)
    return torch.tensor([totals[edge] for edge in edges])


def path_effects(
    model: Any, task: GreaterThan, layer: int, head: int
) -> Float[Tensor, "layer head"]:
    """The mean readout with the path from one head to each later head's values patched."""
    from transformer_lens.patching import get_act_patch_direct_path

    name, rows = f"blocks.{layer}.attn.hook_z", torch.arange(len(task.clean))
    own, donor = (
        model.run_with_cache(b.tokens, names_filter=name, stop_at_layer=layer + 1)[1]
        for b in (task.clean, task.corrupted)
    )
    metric = partial(_metric, task, rows)
    return get_act_patch_direct_path(
        model, task.clean.tokens, donor, own, metric, layer, head, "v", verbose=False
    ).cpu()


def _metric(task: GreaterThan, rows: Tensor, logits: Tensor) -> Float[Tensor, ""]:
    return task.score(logits[torch.arange(len(rows)), task.clean.lengths[rows] - 1], rows).mean()


def _name(node: Any) -> str:
    if node.kind in ("embed", "logits"):
        return "input" if node.kind == "embed" else "logits"
    if node.kind in ("mlp_in", "mlp_out"):
        return f"m{node.layer}"
    return f"a{node.layer}.h{node.head}" + (
        "" if node.kind == "attn_head_out" else f"<{node.kind[0]}>"
    )
