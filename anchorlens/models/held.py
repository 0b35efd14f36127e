"""The transformers model that the user holds, for code that must run it and not its bridge."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anchorlens.errors import AnchorlensError
from anchorlens.models.adapters.base import Adapter
from anchorlens.models.bridging.shared_weights import language_model
from anchorlens.models.bridging.syncing import SyncedForward

# Any id would serve. With one token, every implementation of attention gives the same result.
_TEST_TOKEN = 11


def held_model(model: Adapter) -> Any:
    """The transformers model whose weights a bridge shares."""
    if not isinstance(forward := vars(model.model).get("forward"), SyncedForward):
        raise AnchorlensError(
            "This needs the transformers or PEFT model that you hold, not a TransformerLens model."
        )
    return language_model(forward._get_model())


def site_modules(model: Adapter, site: str) -> list[nn.Module]:
    """For each layer, the module of the held model whose output is the activation at `site`.

    That differs by family: `mlp_out` is the MLP's output in Llama, and a later norm's in Gemma. So
    both models are run on one token, and their activations are matched.
    """
    held, found = held_model(model), model.findings.setdefault("site modules", {})
    if site not in found:
        found[site] = _match_modules(model, held, site)
    return [held.get_submodule(name) for name in found[site]]


def first_output(output: Any) -> Any:
    """A module's activation, without what it returns beside that, such as a router's logits."""
    return output[0] if isinstance(output, tuple) and output else output


@torch.no_grad()
def _match_modules(model: Adapter, held: nn.Module, site: str) -> list[str]:
    wanted: dict[Any, Tensor] = {}
    outputs: dict[Any, Tensor] = {}

    def keep(kept: dict[Any, Tensor], key: Any, output: Any) -> None:
        if isinstance(value := first_output(output), Tensor) and value.numel() == model.width(site):
            kept[key] = value.flatten().to("cpu", torch.float32, copy=True)

    tokens, layers = torch.tensor([[_TEST_TOKEN]], device=model.device), range(model.n_layers)
    hooks = [hook for at in layers for hook in model.hooks(site, at, partial(keep, wanted, at))]
    with model.exclusive(), model.evaluating(), model.attached(hooks):
        model.forward(tokens, torch.ones_like(tokens, dtype=torch.bool))
    with ExitStack() as stack:
        for name, module in held.named_modules():
            hook = partial(lambda name, _, __, output: keep(outputs, name, output), name)
            stack.enter_context(module.register_forward_hook(hook))
        held(tokens)

    # Of modules with equal outputs, the outermost ends last. It alone is sure to see every token.
    names = list(reversed(outputs))
    offered, matched = torch.stack([outputs[name] for name in names]), []
    for layer in layers:
        error, best = (offered - wanted[layer]).norm(dim=-1).min(0)
        if not error <= model.rounding * model.n_layers * wanted[layer].norm():
            raise AnchorlensError(
                f"No module of this model gives {site} at layer {layer}, so it cannot be read from "
                "the model's own generate. Call model.eval(), or leave out `generate`."
            )
        matched.append(names[best])
    return matched
