"""One view of a model, whichever TransformerLens class it is."""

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
from anchorlens.models.modules import detach, foreign_hooks, overridden, without_foreign_hooks
from anchorlens.models.precision import HALF, float32_from
from anchorlens.tokens.chats import end_of_turn

#: A `HookedTransformer` (TransformerLens 3.9) or a `TransformerBridge`. No release has both types.
Model: TypeAlias = Any
#: An entry of `fwd_hooks`.
Hook: TypeAlias = tuple[str, Callable[..., Tensor | None]]

# In the order in which a block reaches them.
HOOK_NAMES = {
    "resid_pre": "hook_resid_pre",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "scores": "attn.hook_attn_scores",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "resid_mid": "hook_resid_mid",
    "mlp_out": "hook_mlp_out",
    "resid_post": "hook_resid_post",
}
EDGE_SITES = ("scores", "pattern")
TOKEN_SITES = tuple(site for site in HOOK_NAMES if site not in EDGE_SITES)


@dataclass(frozen=True)
class Attention:
    """Which keys each token of one block call attends to, and the positions of both.

    `memo` keeps what an adapter derives from these, since every layer asks for the same.
    """

    position: Int[Tensor, "tile query"]
    key_position: Int[Tensor, "tile key"]
    visible: Bool[Tensor, "tile query key"]
    memo: dict[Any, Any] = field(default_factory=dict)


#: Takes the `[tile, query, head, d_head]` keys and values of a call, and gives `[tile, key, ...]`.
Exchange: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
#: Runs one of the model's own blocks: `(layer, hidden, attention, exchange) -> hidden`.
BlockRunner: TypeAlias = Callable[[int, Tensor, Attention, Exchange], Tensor]


class Stop(Exception):
    """Ends a forward pass that has run as far as it is needed."""


# What outlasts a call is kept beside the model, not on it.
_locks: WeakKeyDictionary[Model, AbstractContextManager[Any]] = WeakKeyDictionary()
_findings: WeakKeyDictionary[nn.Module, dict[Any, dict[str, Any]]] = WeakKeyDictionary()
# The layers of all known families repeat within this many, unless their config lists their kinds.
_SAMPLE_LAYERS = 4


class Adapter(ABC):
    """Wraps a model for the length of one call, and leaves it as it was found.

    Attributes:
        needs_trials: Whether its hooks must be tried before they can be trusted.
        edits_edges: Whether an edit to attention scores takes effect.
        reads_patterns: Whether attention patterns can be read.
    """

    needs_trials = False
    edits_edges = reads_patterns = True

    def __init__(self, model: Model) -> None:
        self.model, self.cfg = model, model.cfg
        self.n_layers: int = self.cfg.n_layers

    @abstractmethod
    def embed(
        self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]
    ) -> Float[Tensor, "token d_model"]:
        """The input of the first block, for tokens at any positions."""

    @abstractmethod
    def block_runner(self, length: int) -> BlockRunner:
        """Runs single blocks on tokens whose positions are below `length`."""

    @property
    @abstractmethod
    def stable_length(self) -> int:
        """The longest row in which a token's activations do not depend on the row's length."""

    @property
    @abstractmethod
    def embedding(self) -> Tensor:
        """The token embeddings, which show the dtype of the activations."""

    @cached_property
    def device(self) -> torch.device:
        """Where inputs go."""
        device = self.embedding.device
        return torch.device(self.cfg.device or "cpu") if device.type == "meta" else device

    @abstractmethod
    def unembed(self, hidden: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        """The logits for outputs of the last block."""

    def forward(
        self, tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos vocab"]:
        """The model's ordinary forward pass."""
        mask = real.long().to(self.device)
        # Padding may hold any id, such as -100, and it is embedded like the rest.
        tokens = tokens.to(self.device).clamp(0, self.cfg.d_vocab - 1)
        with self.head_in_float32():
            return self.model(tokens, attention_mask=mask, **self._positions(mask))

    def run_layers(
        self, tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"], depth: int
    ) -> None:
        """The ordinary forward pass through the first `depth` layers, for their hooks' sake."""

        def stop(*_: Any, **__: Any) -> None:
            raise Stop

        following = self.model.blocks[depth] if depth < self.n_layers else self.model.unembed
        with overridden({following: {"forward": stop}}), suppress(Stop):
            self.forward(tokens, real)

    def head_in_float32(self) -> AbstractContextManager[None]:
        """Inside this block, all that follows the input of the last norm is computed in fp32."""
        if self.embedding.dtype not in HALF:
            return nullcontext()
        head = (getattr(self.model, name, None) for name in ("ln_final", "unembed"))
        return float32_from([module for module in head if module is not None])

    def exclusive(self) -> AbstractContextManager[Any]:
        """The model's lock. Calls add hooks and swap methods, so threads must take turns."""
        return _locks.setdefault(self.model, RLock())

    @property
    def findings(self) -> dict[str, Any]:
        """What checks have found of this model, in its present dtype and on its present device."""
        state = (self.embedding.dtype, self.device, self.rounding, len(self._points))
        return _findings.setdefault(self._roots()[-1], {}).setdefault(state, {})

    @property
    def rounding(self) -> float:
        """The relative error that rounding alone may cause, between two ways to run a layer."""
        # TF32 has the ten bits of float16.
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        dtype = self.embedding.dtype
        return max(
            1e-4, 4 * torch.finfo(torch.float16 if tf32 and dtype not in HALF else dtype).eps
        )

    @property
    def sample_depth(self) -> int:
        """How many layers hold one of each kind, such as local and global attention."""
        kinds = list(getattr(self.cfg, "layer_types", None) or self.cfg.attn_types or [None])
        return min(max(_SAMPLE_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)), self.n_layers)

    def checksum(self) -> list[Any]:
        """Changes with the weights, and when the bridge of a held model is built again."""
        held = {w for module in self._modules for w in module._parameters.values() if w is not None}
        return [ref(self._roots()[-1]), *map(weight_checksum, sorted(held, key=id))]

    def _positions(self, mask: Int[Tensor, "batch pos"]) -> dict[str, Tensor]:
        """The arguments that make positions count from each row's first real token."""
        return {}

    def end_tokens(self) -> set[int]:
        """The tokens with which the model ends its text or its turn."""
        if (tokenizer := self.model.tokenizer) is None:
            return set()
        return {tokenizer.eos_token_id, *end_of_turn(tokenizer)} - {None}

    def has_site(self, site: str, layer: int) -> bool:
        """Whether a layer has the hook point of a site."""
        return f"blocks.{layer}.{HOOK_NAMES[site]}" in self._points

    def check_site(self, site: str, layers: Sequence[int] | None = None) -> None:
        """Check that the model has a site at some layers; by default at all."""
        lacking = [at for at in range(self.n_layers) if not self.has_site(site, at)]
        if not any(at in lacking for at in layers or lacking):
            return
        if all(getattr(self.model.blocks[at], "attn", None) is None for at in lacking):
            why = ": they are state-space, linear-attention or convolution layers"
        else:
            why = ": its attention and MLP run in parallel" if site == "resid_mid" else ""
        where = "any of its layers" if len(lacking) == self.n_layers else f"layers {lacking}"
        raise AnchorlensError(f"This model has no site {site!r} at {where}{why}.")

    def n_heads(self, site: str) -> int | None:
        """How many heads a site has, if it has heads."""
        if site in ("k", "v") and not getattr(self.cfg, "ungroup_grouped_query_attention", False):
            return getattr(self.cfg, "n_key_value_heads", None) or self.cfg.n_heads
        return self.cfg.n_heads if site in ("k", "v", "z", *EDGE_SITES) else None

    def width(self, site: str) -> int:
        """How many numbers a token has at a site."""
        heads = self.n_heads(site)
        return heads * self.cfg.d_head if heads else self.cfg.d_model

    def hooks(self, site: str, layer: int, change: Callable[[Tensor], Tensor | None]) -> list[Hook]:
        """Hooks that pass a site's activation through `change`, which returns `None` to look."""
        return [(f"blocks.{layer}.{HOOK_NAMES[site]}", lambda activation, hook: change(activation))]

    @contextmanager
    def attached(self, hooks: Iterable[Hook]) -> Iterator[None]:
        """Add hooks, and afterwards remove just those."""
        with ExitStack() as stack:
            for name, hook in hooks:
                if name not in self._points:
                    raise AnchorlensError(f"This model has no hook point {name}.")
                point = self._points[name]
                point.add_hook(hook)
                stack.callback(detach, point, point.fwd_hooks[-1])
            yield

    def has_foreign_hooks(self) -> bool:
        """Whether anyone but the libraries that run the model has hooks on it."""
        return any(foreign_hooks(self._modules))

    def without_foreign_hooks(self) -> AbstractContextManager[None]:
        """Take those hooks off for a while."""
        return without_foreign_hooks(self._modules)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch dropout off for a while."""
        training = [module for module in self._modules if module.training]
        try:
            for module in training:
                object.__setattr__(module, "training", False)
            yield
        finally:
            for module in training:
                object.__setattr__(module, "training", True)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Keep gradients away from the weights for a while."""
        # By name, since offloading puts a new tensor in a weight's place each time it is used.
        places = [
            (module._parameters, name)
            for module in self._modules
            for name, weight in module._parameters.items()
            if weight is not None and weight.requires_grad
        ]
        try:
            for held, name in places:
                held[name].requires_grad_(False)  # type: ignore[union-attr]
            yield
        finally:
            for held, name in places:
                held[name].requires_grad_(True)  # type: ignore[union-attr]

    @cached_property
    def multipliers(self) -> set[nn.Module]:
        """The modules in whose own `forward` the products with weight matrices happen."""
        return {module for module in self._modules if self._multiplies(module)}

    def _multiplies(self, module: nn.Module) -> bool:
        return any(w is not None and w.ndim > 1 for w in module._parameters.values())

    @cached_property
    def _points(self) -> dict[str, Any]:
        return self.model.hook_dict

    @cached_property
    def _modules(self) -> set[nn.Module]:
        # `modules()` builds a name for each of thousands of modules, which shows on a single row.
        found, level = set(), set(self._roots())
        while level:
            found |= level
            level = {m for parent in level for m in parent._modules.values() if m is not None}
            level -= found
        return found

    def _roots(self) -> list[nn.Module]:
        return [self.model]


def weight_checksum(weight: Tensor) -> tuple[Any, ...]:
    """Changes with a tensor. It reads every value, since a write to `.data` leaves no trace."""
    if weight.is_meta or not weight.numel():
        return weight.dtype, weight.device
    # Sums of bit patterns lose nothing small. Those by row and by column show a change of order.
    rows = weight.detach().reshape(len(weight) if weight.ndim > 1 else 1, -1)
    bits = rows.contiguous().view(torch.uint8)
    aligned = bits.shape[1] % 8 == 0 and bits.storage_offset() % 8 == 0
    bits = bits.view(torch.int64) if aligned else bits
    sums = torch.cat([bits.sum(0), bits.sum(1)])
    total = int((sums * (2 * torch.arange(len(sums), device=sums.device) + 1)).sum())
    return weight.dtype, weight.device, 0 if weight.is_inference() else weight._version, total
