"""One edited forward pass, as an expert would write it on each library.

Rows are padded on the right, so causal attention needs no mask, and no pass computes logits.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


@dataclass(frozen=True)
class Pass:
    """What one pass does: hide edges in some layers, overwrite one site, keep some activations.

    `keep` names a site. For `Transformers` it may name several, with spaces between them.
    """

    tokens: Int[Tensor, "row pos"]
    hidden_edges: Bool[Tensor, "row #head query key"] | None = None
    layers: Sequence[int] = ()
    write: tuple[str, Callable[[Tensor], Tensor]] | None = None
    keep: tuple[str, Callable[[Tensor], Tensor]] | None = None
    stop: int | None = None


Output = tuple[Float[Tensor, "row pos d_model"], list[Tensor]]


class Lens:
    """TransformerLens: `run_with_hooks`, stopping before the unembedding."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def run(self, work: Pass) -> Output:
        names = {"resid_pre": "hook_resid_pre", "mlp_out": "hook_mlp_out", "z": "attn.hook_z"}
        stop, kept, hooks = work.stop or self.model.cfg.n_layers, [], []

        def cut(scores: Tensor, hook: Any) -> Tensor:
            return scores.masked_fill_(work.hidden_edges, -torch.inf)

        def write(x: Tensor, hook: Any) -> Tensor:
            return work.write[1](x.flatten(2)).view_as(x)

        def keep(x: Tensor, hook: Any) -> None:
            kept.append(work.keep[1](x.flatten(2)))

        for layer in work.layers:
            site, hook = (
                (names[work.write[0]], write) if work.write else ("attn.hook_attn_scores", cut)
            )
            hooks.append((f"blocks.{layer}.{site}", hook))
        if work.keep:
            hooks += [(f"blocks.{layer}.{names[work.keep[0]]}", keep) for layer in range(stop)]
        return self.model.run_with_hooks(work.tokens, fwd_hooks=hooks, stop_at_layer=stop), kept

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.unembed(self.model.ln_final(hidden[None]))[0]


def _blocks(base: Any) -> Any:
    return base.h if hasattr(base, "h") else base.layers


def _attention(block: Any) -> Any:
    return block.attn if hasattr(block, "attn") else block.self_attn


def _input_of(block: Any, site: str) -> Any:
    """The module whose input is the site."""
    attention = _attention(block)
    projection = attention.c_proj if hasattr(attention, "c_proj") else attention.o_proj
    return projection if site == "z" else block


def _mask(work: Pass) -> Bool[Tensor, "row #head query key"] | None:
    return None if work.hidden_edges is None else (~work.hidden_edges).tril()


class _Stopped(Exception):
    """Ends a pass at the first layer that is not needed."""


def _stop(*_: Any) -> None:
    raise _Stopped


class Transformers:
    """Raw PyTorch hooks on a transformers model with fused attention."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def run(self, work: Pass) -> Output:
        kept, mask = [], _mask(work)

        def cut(_: Any, args: Any, kwargs: Any) -> Any:
            return args, kwargs | {"attention_mask": mask}

        def write(_: Any, args: Any) -> Any:
            return work.write[1](args[0]), *args[1:]

        def keep(_: Any, args: Any, output: Any = None) -> None:
            seen = args if output is None else output
            kept.append(work.keep[1](seen[0] if isinstance(seen, tuple) else seen))

        hidden = None
        with ExitStack() as handles, suppress(_Stopped):
            for layer, block in enumerate(_blocks(self.module.base_model)):
                if layer in work.layers and work.write:
                    handles.push(_input_of(block, work.write[0]).register_forward_pre_hook(write))
                elif layer in work.layers:
                    handles.push(_attention(block).register_forward_pre_hook(cut, with_kwargs=True))
                if layer == work.stop:
                    handles.push(block.register_forward_pre_hook(_stop))
                outputs = {"attn_out": _attention(block), "mlp_out": block.mlp, "resid_post": block}
                for site in work.keep[0].split() if work.keep else ():
                    if site in outputs:
                        handles.push(outputs[site].register_forward_hook(keep))
                    else:
                        handles.push(_input_of(block, site).register_forward_pre_hook(keep))
            hidden = self._forward(work)
        return hidden, kept

    def _forward(self, work: Pass) -> Tensor:
        return self.module.base_model(work.tokens, use_cache=False).last_hidden_state

    def logits(self, hidden: Tensor) -> Tensor:
        return self.module.lm_head(hidden)


class Expert(Transformers):
    """`Transformers`, resuming from the untouched pass at the first edited layer."""

    def _forward(self, work: Pass) -> Tensor:
        blocks = _blocks(self.module.base_model)
        resumes = work.layers and work.layers[0] > 0 and self.tokens is work.tokens
        with ExitStack() as stack:
            if not work.layers:
                self.tokens, self.inputs = work.tokens, []
                for block in blocks:
                    stack.push(
                        block.register_forward_pre_hook(lambda _, a: self.inputs.append(a[0]))
                    )
            for block in blocks[: work.layers[0]] if resumes else ():
                block.forward = lambda *_, **__: self.inputs[work.layers[0]]
                stack.callback(delattr, block, "forward")
            return super()._forward(work)


class NNsight:
    """nnsight: one trace for each pass, on a model with fused attention."""

    def __init__(self, module: Any) -> None:
        import nnsight

        self.module, self.base = module, nnsight.NNsight(module.base_model)

    def run(self, work: Pass) -> Output:
        kept, mask = [], _mask(work)
        with self.base.trace(work.tokens, use_cache=False):
            for layer, block in enumerate(_blocks(self.base)):
                if layer in work.layers and work.write:
                    target = _input_of(block, work.write[0])
                    target.input = work.write[1](target.input)
                elif layer in work.layers:
                    args, kwargs = _attention(block).inputs
                    _attention(block).inputs = args, kwargs | {"attention_mask": mask}
                if work.keep and work.keep[0] == "mlp_out":
                    kept.append(work.keep[1](block.mlp.output))
                elif work.keep:
                    kept.append(work.keep[1](_input_of(block, work.keep[0]).input))
            hidden = self.base.output.last_hidden_state.save()
        return hidden, kept

    def logits(self, hidden: Tensor) -> Tensor:
        return self.module.lm_head(hidden)
