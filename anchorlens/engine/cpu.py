"""All tuning for CPUs. `options(cpu_tuning=False)` turns every part of it off.

1. PyTorch gives fp32 products to MKL, which uses half the vector width on processors that are not
   Intel's. It also ships oneDNN, which uses all of it. We call that where there is AVX-512,
   and otherwise for products of a few tokens.
2. A processor without bf16 or fp16 instructions is several times slower in those than in fp32.
   There we multiply in fp32 and round the product back. PyTorch's own kernel adds up in fp32 too.
3. A block is given only as many tokens at once as fit in the cores' caches.
4. glibc is made to keep freed memory while a model runs, and to give it back on request.
"""

import ctypes
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anchorlens.engine import settings
from anchorlens.models import Adapter
from anchorlens.models.adapters.precision import HALF, widened
from anchorlens.models.modules import overridden

# Below this many weights, a product takes less time than oneDNN needs to set it up.
_MIN_WEIGHTS = 2**16
# Below this many tokens, converting a half-precision weight takes longer than it saves.
_MIN_TOKENS = 8
# With AVX2 alone, oneDNN is up to twice as fast as MKL on a few tokens, and slower on many.
_MAX_AVX2_TOKENS = 32
# About this many tokens for each thread keep a block's activations in the cores' caches.
_TOKENS_PER_THREAD = 256
# glibc raises its threshold for using mmap to the size of a freed block, up to 32 MiB.
_LARGE_BLOCK_BYTES = 31 * 2**20
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


def has_fast_products(device: torch.device | str) -> bool:
    """Whether oneDNN can take over products on a device. `_suits_onednn` says which."""
    wide = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return _enabled() and torch.device(device).type == "cpu" and wide and bool(usable)


def fast_products(device: torch.device | str = "cpu") -> AbstractContextManager[Any]:
    """Inside this context, fp32 linear layers on a CPU run through oneDNN where that can help."""
    return _Intercept(_use_onednn) if has_fast_products(device) else nullcontext()


def fast_layers(model: Adapter, unembedding: bool = True) -> AbstractContextManager[Any]:
    """`fast_products` for just the modules that multiply by weights.

    Every tensor operation inside that context takes a detour through Python. Around whole blocks,
    the detours would be a sixth of the time of a pass over a few tokens. Without `unembedding`,
    the logits come from PyTorch's default kernel.
    """
    if not has_fast_products(model.device):
        return nullcontext()
    if _is_emulated(model.embedding.dtype):
        return _Intercept(_multiply_in_float32)
    spared = set(() if unembedding else model.model.unembed.modules())
    rules = {m: _skip_weight_copy if m in spared else _use_onednn for m in model.multipliers}
    return overridden(
        {m: {"forward": partial(_intercepted, rule, m.forward)} for m, rule in rules.items()}
    )


def tokens_per_call(batch_tokens: int, device: torch.device) -> int:
    """How many tokens to give a block at once."""
    if device.type != "cpu" or not _enabled():
        return batch_tokens
    return min(batch_tokens, _TOKENS_PER_THREAD * max(2, torch.get_num_threads()))


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory, which saves a tenth of a CPU's time in page faults."""
    if _enabled():
        # Allocating and freeing the block is enough. It is never touched, so it costs nothing.
        torch.empty(_LARGE_BLOCK_BYTES, dtype=torch.uint8)


def release_memory() -> None:
    """Hand freed memory back. glibc keeps the gaps between small objects, and they add up."""
    if _enabled() and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _enabled() -> bool:
    return settings.current.get().cpu_tuning


class _Intercept(TorchFunctionMode):
    """Replaces each torch call that has no keyword arguments with `rule(func, *args)`."""

    def __init__(self, rule: Callable[..., Any]) -> None:
        self.rule = rule

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **kwargs) if kwargs else self.rule(func, *args)


def _intercepted(
    rule: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with _Intercept(rule):
        return forward(*args, **kwargs)


def _skip_weight_copy(func: Callable[..., Any], *args: Any) -> Any:
    """HookedTransformer copies `W.T` on every call, but products read it as fast where it lies."""
    is_matrix = func is Tensor.contiguous and args[0].ndim == 2
    return args[0] if is_matrix and isinstance(args[0]._base, torch.nn.Parameter) else func(*args)


def _use_onednn(func: Callable[..., Any], *args: Any) -> Any:
    if func is torch.nn.functional.linear and _suits_onednn(*args):
        return _linear(*args)
    if func is torch.addmm and args[0].ndim == 1 and _suits_onednn(args[1], args[2], args[0]):
        return _linear(args[1], args[2].T, args[0])
    return _skip_weight_copy(func, *args)


def _multiply_in_float32(func: Callable[..., Any], *args: Any) -> Any:
    """This covers attention's products. `_linear` converts the factors of linear layers."""
    if func in _MATMULS and args[0].ndim > 2 and args[1].ndim > 2 and args[0].dtype in HALF:
        return func(args[0].float(), args[1].float()).to(args[0].dtype)
    return _use_onednn(func, *args)


@cache
def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def _is_emulated(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    trained = weight.requires_grad or (bias is not None and bias.requires_grad)
    tokens = x.shape[:-1].numel()
    converts = _is_emulated(x.dtype) and tokens >= _MIN_TOKENS
    faster = x.dtype == torch.float32 and (tokens <= _MAX_AVX2_TOKENS or _has_avx512())
    return (
        x.dtype == weight.dtype
        and (faster or converts)
        and x.is_cpu
        and weight.is_cpu
        and weight.ndim == 2
        and x.ndim > 1
        and x.numel() > 0
        and weight.numel() >= _MIN_WEIGHTS
        and not (trained and torch.is_grad_enabled())
    )


def _linear(
    x: Float[Tensor, "*batch d_in"], weight: Float[Tensor, "d_out d_in"], bias: Tensor | None = None
) -> Float[Tensor, "*batch d_out"]:
    if x.requires_grad and torch.is_grad_enabled():
        return _FrozenLinear.apply(x, weight, bias)
    if x.dtype in HALF:
        return _linear(*map(widened, (x, weight, bias))).to(x.dtype)
    # The bridge cuts GPT-2's q, k and v out of one matrix. oneDNN is very slow on such a slice.
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.clone()
    # Weights repacked for oneDNN are faster on 4 to 16 tokens, but would double the model's memory.
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    """A product whose gradient reaches its input only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _linear(grads[0].contiguous(), ctx.saved_tensors[0].T), None, None
