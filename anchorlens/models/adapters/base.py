"""`Adapter`: one interface to a model, whichever TransformerLens class it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from threading import RLock
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, ref

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from anchorlens.errors import AnchorlensError
from anchorlens.models.adapters.foreign_hooks import foreign_hooks, without_foreign_hooks
from anchorlens.models.adapters.hook_calls import in_the_pass_only, marking_foreign_hooks
from anchorlens.models.adapters.precision import HALF, float32_from
from anchorlens.models.adapters.sites import HEAD_SITES, KV_SITES, TOKEN_SITES, hook_name
from anchorlens.models.chat_templates import end_of_turn
from anchorlens.models.modules import (
    Model,
    all_submodules,
    is_instance,
    overridden,
    weight_checksum,
)

# Two correct ways to run a layer add their terms in different orders. They may differ by this many
# rounding steps of the dtype. fp32's steps are so fine that it is allowed the fixed share instead.
_ROUNDING_STEPS, _FP32_ROUNDING = 4, 1e-4
# Every known family repeats its kinds of layer within this many, unless its config lists them.
_LAYER_PERIOD = 4
_WHY_LACKING = {
    "resid_mid": ": its attention and MLP run in parallel",
    "mlp_in": ": its MLP has no norm of its own, and shares its input with attention",
}


#: A fused kernel for attention: `(queries, keys, values, additive mask, scale) -> z`. The heads are
#: on the second axis, and keys and values may have fewer of them.
Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


@dataclass(frozen=True)
class Attention:
    """The positions and the attention mask for one call of a `BlockRunner`.

    Attributes:
        position: The position of each query token in its own row of text.
        key_position: The position of each key.
        visible: Which keys each query attends to. A sliding window is applied on top of this.
        memo: The masks and rotary tables that an adapter derives from these. All layers share them.
        consecutive: Whether the queries follow each other in one row, and the keys are that row's
            tokens from the last query backwards. A mask is then the same along each diagonal.
        attend: If given, it takes the place of the block's scores and pattern, and of their hooks.

    Example:
        >>> position = torch.arange(3)[None]
        >>> causal = al.models.Attention(position, position, torch.ones(1, 3, 3).tril().bool())
        >>> causal.visible.sum(-1)
        tensor([[1, 2, 3]])
    """

    position: Int[Tensor, "sequence query"]
    key_position: Int[Tensor, "sequence key"]
    visible: Bool[Tensor, "sequence query key"]
    memo: dict[Any, Any] = field(default_factory=dict)
    consecutive: bool = False
    attend: Attend | None = None


#: An entry of `fwd_hooks`.
Hook: TypeAlias = tuple[str, Callable[..., Tensor | None]]
#: The KV cache's update. It takes the new keys and values, `[tile, query, head, d_head]`, and
#: returns all that the queries attend over, `[tile, key, head, d_head]`.
CacheUpdate: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
#: Runs one of the model's own blocks: `(layer, hidden, attention, update_cache) -> hidden`.
BlockRunner: TypeAlias = Callable[[int, Tensor, Attention, CacheUpdate], Tensor]


class StopForward(Exception):
    """Ends a forward pass that has run as far as it is needed."""


# An adapter lasts for one call. What must last longer is kept here, so the model is not modified.
_locks: WeakKeyDictionary[Model, AbstractContextManager[Any]] = WeakKeyDictionary()
_findings: WeakKeyDictionary[nn.Module, dict[Any, dict[str, Any]]] = WeakKeyDictionary()


class Adapter(ABC):
    """The interface through which the engine runs a model. Make one with `adapt`.

    It wraps the model for the length of one call, and leaves it as it was found.

    Attributes:
        model: The TransformerLens model.
        cfg: Its config.
        n_layers: Its number of layers.
        needs_trials: Whether its hook points must be tested before they can be trusted.
        edits_edges: Whether an edit to attention scores takes effect.
        reads_patterns: Whether attention patterns can be read.
        fused: Whether the self-check has shown that its blocks can use a fused kernel.

    Example:
        >>> adapter, shapes = al.models.adapt(model), []
        >>> with adapter.attached(adapter.hooks("z", 0, lambda z: shapes.append(z.shape[2:]))):
        ...     logits = adapter.forward(batch.tokens, batch.real)
        >>> shapes
        [torch.Size([12, 64])]
    """

    needs_trials = fused = False
    edits_edges = reads_patterns = True

    def __init__(self, model: Model) -> None:
        self.model, self.cfg = model, model.cfg
        self.n_layers: int = self.cfg.n_layers

    # What each model class implements.

    @property
    @abstractmethod
    def embedding(self) -> Float[Tensor, "vocab d_embed"]:
        """The token embeddings. The activations have their dtype."""

    @property
    @abstractmethod
    def stable_length(self) -> int:
        """The longest row in which a token's activations do not depend on the row's length."""

    @abstractmethod
    def embed(
        self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]
    ) -> Float[Tensor, "token d_model"]:
        """The input of the first block, for tokens at any positions."""

    @abstractmethod
    def block_runner(self, length: int) -> BlockRunner:
        """A function that runs single blocks, on tokens whose positions are below `length`."""

    @abstractmethod
    def unembed(self, hidden: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        """The logits for outputs of the last block."""

    # The ordinary forward pass.

    def forward(
        self, tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos vocab"]:
        """The logits of the model's ordinary forward pass. `real` is false on padding."""
        return self._call_model(tokens, real)

    def logits_at(
        self,
        tokens: Int[Tensor, "batch pos"],
        real: Bool[Tensor, "batch pos"],
        read: Bool[Tensor, "batch pos"],
    ) -> Float[Tensor, "token vocab"]:
        """The ordinary forward pass, in which only the tokens that are `read` are unembedded."""
        unembed = self.model.unembed.forward
        with overridden(in_the_pass_only(self.model.unembed, lambda x: unembed(x[read][None]))):
            return self._call_model(tokens, real)[0]

    def _call_model(self, tokens: Tensor, real: Tensor) -> Tensor:
        mask = real.long().to(self.device)
        # Padding may hold any id, such as -100, and it is embedded like the rest.
        tokens = tokens.to(self.device).clamp(0, self.cfg.d_vocab - 1)
        with self.head_in_float32():
            return self.model(tokens, attention_mask=mask, **self._position_arguments(mask))

    def run_layers(
        self, tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"], depth: int
    ) -> None:
        """Run the ordinary forward pass through the first `depth` layers, to fire their hooks."""
        with self.stopped_after(depth):
            self.forward(tokens, real)

    @contextmanager
    def stopped_after(
        self, depth: int, unless: Callable[[], object] = lambda: False
    ) -> Iterator[list[Any]]:
        """End this block as soon as a forward pass in it has run the first `depth` layers.

        The list then holds the positional arguments of the next block, which start with its input.
        """
        arguments: list[Any] = []
        following = self.model.blocks[depth] if depth < self.n_layers else self.model.unembed
        forward = following.forward

        def stop(*args: Any, **kwargs: Any) -> Any:
            if unless():
                return forward(*args, **kwargs)
            arguments.extend(args)
            raise StopForward

        with overridden(in_the_pass_only(following, stop)), suppress(StopForward):
            yield arguments

    def next_logits(
        self, tokens: Int[Tensor, "batch new"], real: Bool[Tensor, "batch pos"], cache: Any
    ) -> Float[Tensor, "batch vocab"]:
        """A pass as the model's own `generate` makes it, which unembeds only the last position.

        `cache` comes from `new_cache`, and gains the new tokens. `real` covers the old ones too.
        """
        tokens = tokens.clamp(0, self.cfg.d_vocab - 1).to(self.device)
        arguments = self._cache_arguments(cache, real.long().to(self.device), tokens.shape[1])
        with self.head_in_float32():
            unembed = self.model.unembed.forward
            at_last = in_the_pass_only(self.model.unembed, lambda x, **k: unembed(x[:, -1:], **k))
            with overridden(at_last):
                return self.model(tokens, **arguments)[:, -1]

    @abstractmethod
    def new_cache(self, n_rows: int) -> Any:
        """An empty KV cache of the model's own kind, which keeps every position."""

    @abstractmethod
    def _cache_arguments(
        self, cache: Any, mask: Int[Tensor, "batch pos"], n_new: int
    ) -> dict[str, Any]:
        """The arguments of a pass over the last `n_new` positions of `mask`."""

    def _position_arguments(self, mask: Int[Tensor, "batch pos"]) -> dict[str, Tensor]:
        """The arguments that make positions count from each row's first real token."""
        return {}

    # Sites and hooks.

    def has_site(self, site: str, layer: int) -> bool:
        """Whether a layer has the hook point of a site."""
        if site == "mlp_post" and self._has_experts(layer):
            return False  # A bridge gives that name to the output of all the experts together.
        return self._hook_name(site, layer) in self._hook_points

    def _hook_name(self, site: str, layer: int) -> str:
        return hook_name(site, layer)

    def _has_experts(self, layer: int) -> bool:
        mlp = self.model.blocks[layer]._modules.get("mlp")
        sparse = is_instance(mlp, "MoE", "GptOssMoE", "MoEBridge")
        return sparse and not vars(mlp).get("_bound_dense")

    def check_site(self, site: str, layers: Sequence[int] | None = None) -> None:
        """Raise an error unless the model has a site at these layers; by default at all."""
        lacking = [layer for layer in range(self.n_layers) if not self.has_site(site, layer)]
        if not lacking or (layers and set(layers).isdisjoint(lacking)):
            return
        if site == "mlp_post" and all(map(self._has_experts, lacking)):
            why = ": in a mixture of experts, each token goes through different neurons"
        elif all(getattr(self.model.blocks[layer], "attn", None) is None for layer in lacking):
            why = ": they are state-space, linear-attention or convolution layers"
        else:
            why = _WHY_LACKING.get(site, "")
        where = "any of its layers" if len(lacking) == self.n_layers else f"layers {lacking}"
        raise AnchorlensError(f"This model has no site {site!r} at {where}{why}.")

    def token_site(self, site: str, layers: Sequence[int] | None = None) -> str:
        """As `check_site`, for a site that holds one activation for each token. Returns `site`."""
        if site == "pattern":
            raise AnchorlensError(
                "The site 'pattern' holds a weight for each query and key, not a vector for each "
                "token. Read it with Attention(queries, keys). Edit it with Patch, a zero Ablate, "
                "Knockout or Rescale."
            )
        if site not in TOKEN_SITES:
            sites = ", ".join(TOKEN_SITES)
            raise AnchorlensError(f"Unknown site {site!r}. The sites are {sites} and pattern.")
        self.check_site(site, layers)
        return site

    def n_heads(self, site: str) -> int | None:
        """How many heads a site has, or `None` if it has no head axis."""
        if site in KV_SITES and not getattr(self.cfg, "ungroup_grouped_query_attention", False):
            return getattr(self.cfg, "n_key_value_heads", None) or self.cfg.n_heads
        return self.cfg.n_heads if site in HEAD_SITES else None

    @property
    def n_neurons(self) -> int:
        """How many neurons an MLP has."""
        return self.cfg.d_mlp

    def width(self, site: str) -> int:
        """How many numbers a token has at a site."""
        if site == "mlp_post":
            return self.n_neurons
        heads = self.n_heads(site)
        return heads * self.cfg.d_head if heads else self.cfg.d_model

    def hooks(self, site: str, layer: int, change: Callable[[Tensor], Tensor | None]) -> list[Hook]:
        """Hooks that pass a site's activation to `change`. If that returns `None`, it is kept."""
        return [(self._hook_name(site, layer), lambda activation, hook: change(activation))]

    @contextmanager
    def attached(self, hooks: Iterable[Hook]) -> Iterator[None]:
        """Add hooks inside this block. Afterwards only those are removed."""
        with ExitStack() as stack:
            for name, hook in hooks:
                if name not in self._hook_points:
                    raise AnchorlensError(f"This model has no hook point {name}.")
                point = self._hook_points[name]
                point.add_hook(hook)
                stack.callback(_remove_hook, point, point.fwd_hooks[-1])
            yield

    def has_foreign_hooks(self) -> bool:
        """Whether the model has hooks other than those of the libraries that run it."""
        return any(foreign_hooks(self.all_modules))

    # Modes that last for a `with` block.

    def without_foreign_hooks(self) -> AbstractContextManager[None]:
        """Remove the foreign hooks inside this block."""
        return without_foreign_hooks(self.all_modules)

    def marking_foreign_hooks(self) -> AbstractContextManager[None]:
        """Inside this block, a hook that calls a part of the model gets its ordinary output."""
        return marking_foreign_hooks(self.all_modules)

    def exclusive(self) -> AbstractContextManager[Any]:
        """The model's lock. Calls add hooks and swap methods, so threads must take turns."""
        return _locks.setdefault(self.model, RLock())

    def head_in_float32(self) -> AbstractContextManager[None]:
        """Compute the last norm and all that follows it in fp32 inside this block."""
        if self.embedding.dtype not in HALF:
            return nullcontext()
        head = (getattr(self.model, name, None) for name in ("ln_final", "unembed"))
        return float32_from([module for module in head if module is not None])

    def shortcuts(self) -> AbstractContextManager[None]:
        """In this block, a bridge goes past idle wrappers and takes fewer operations."""
        return nullcontext()

    def evaluating(self) -> AbstractContextManager[None]:
        """Switch dropout off inside this block."""
        return overridden({m: {"training": False} for m in self.all_modules if m.training})

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Stop the weights from requiring gradients inside this block."""
        # By name, since offloading puts a new tensor in a weight's place each time it is used.
        places: list[tuple[Any, str]] = [
            (module._parameters, name)
            for module in self.all_modules
            for name, weight in module._parameters.items()
            if weight is not None and weight.requires_grad
        ]
        try:
            for parameters, name in places:
                parameters[name].requires_grad_(False)
            yield
        finally:
            for parameters, name in places:
                parameters[name].requires_grad_(True)

    # Facts about the model.

    @cached_property
    def device(self) -> torch.device:
        """The device on which the model takes its tokens."""
        device = self.embedding.device
        return torch.device(self.cfg.device or "cpu") if device.type == "meta" else device

    def end_tokens(self) -> set[int]:
        """The tokens with which the model ends its text or its turn."""
        if (tokenizer := self.model.tokenizer) is None:
            return set()
        return {tokenizer.eos_token_id, *end_of_turn(tokenizer)} - {None}

    @property
    def findings(self) -> dict[str, Any]:
        """A cache for the results of checks on this model, in its present dtype and device."""
        state = (self.embedding.dtype, self.device, self.rounding, len(self._hook_points))
        return _findings.setdefault(self._inner_model, {}).setdefault(state, {})

    @property
    def rounding(self) -> float:
        """The relative error that rounding alone may cause, between two ways to run a layer."""
        dtype = self.embedding.dtype
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        if tf32 and dtype not in HALF:
            dtype = torch.float16  # TF32 has the same ten bits of mantissa.
        return max(_FP32_ROUNDING, _ROUNDING_STEPS * torch.finfo(dtype).eps)

    @property
    def sample_depth(self) -> int:
        """How many of the first layers hold one of each kind, such as local and global."""
        kinds = list(getattr(self.cfg, "layer_types", None) or self.cfg.attn_types or [None])
        last_new_kind = max(kinds.index(kind) for kind in kinds)
        return min(max(_LAYER_PERIOD, last_new_kind + 1), self.n_layers)

    def checksum(self) -> list[Any]:
        """A value that changes when the weights do, and when the model's bridge is rebuilt."""
        weights = {w for m in self.all_modules for w in m._parameters.values() if w is not None}
        return [ref(self._inner_model), *map(weight_checksum, sorted(weights, key=id))]

    @cached_property
    def multipliers(self) -> set[nn.Module]:
        """The modules whose own `forward` multiplies by a weight matrix."""
        owners = (module for module in self.all_modules if module._parameters)
        return {m for m in owners for w in m._parameters.values() if w is not None and w.ndim > 1}

    @property
    def _inner_model(self) -> Any:
        """The module that owns the weights. A bridge does not list it among its submodules."""
        return self.model

    @cached_property
    def _hook_points(self) -> dict[str, Any]:
        return self.model.hook_dict

    @cached_property
    def all_modules(self) -> set[nn.Module]:
        return all_submodules(self.model, self._inner_model)


def _remove_hook(point: Any, handle: Any) -> None:
    """Remove one hook from a `HookPoint`. Its own `remove_hooks` would take the user's too."""
    handle.hook.remove()
    point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]
