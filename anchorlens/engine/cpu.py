"""All tuning for CPUs. `options(cpu_tuning=False)` turns every part of it off.

1. Each fp32 linear layer goes to the kernel that `kernels` has measured to be fastest for it.
2. A processor without bf16 or fp16 instructions is several times slower in those than in fp32.
   There we multiply in fp32 and round the product back. PyTorch's own kernel adds up in fp32 too.
3. A block is given only as many tokens at once as fit in the cores' caches.
4. glibc is made to keep freed memory while a model runs, and to give it back on request.
"""

import ctypes
import platform
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anchorlens.engine import kernels, settings
from anchorlens.models import Adapter
from anchorlens.models.adapters.precision import HALF, widened
from anchorlens.models.modules import overridden

# Below this many tokens, converting a half-precision weight takes longer than it saves.
_MIN_TOKENS = 8
# About this many tokens for each thread keep a block's activations in the cores' caches.
_TOKENS_PER_THREAD = 256
# glibc raises its threshold for using mmap to the size of a freed block, up to 32 MiB.
_LARGE_BLOCK_BYTES = 31 * 2**20
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


def has_fast_products(device: torch.device | str) -> bool:
    """Whether oneDNN can take over products on a device. `kernels` says which."""
    wide = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return _enabled() and torch.device(device).type == "cpu" and wide and bool(usable)


def fast_products(device: torch.device | str = "cpu") -> AbstractContextManager[Any]:
    """Inside this context, fp32 linear layers on a CPU run on the fastest kernel for each."""
    return _Intercept(_use_fastest) if has_fast_products(device) else nullcontext()


@contextmanager
def fast_layers(model: Adapter, unembedding: bool = True) -> Iterator[None]:
    """Take the model's shortcuts, and use `fast_products` in the modules that multiply by weights.

    Without `unembedding`, the logits come from PyTorch's default kernel.
    """
    products: AbstractContextManager[Any] = nullcontext()
    if has_fast_products(model.device) and _is_emulated(model.embedding.dtype):
        products = _Intercept(_multiply_in_float32)
    elif has_fast_products(model.device):
        spared = set(() if unembedding else model.model.unembed.modules())
        products = fast_modules(model.multipliers, spared)
    with model.shortcuts(), products:
        yield


def fast_modules(
    modules: Iterable[nn.Module], spared: Container[nn.Module] = ()
) -> AbstractContextManager[None]:
    """`fast_products` inside some modules only, since it sends every operation through Python."""

    # Layers of one shape and layout look their kernels up together.
    known: dict[Any, dict[Any, kernels.Kernel]] = defaultdict(dict)

    def forward(module: nn.Module) -> Callable[..., Any]:
        if module in spared:
            return partial(_intercepted, _skip_weight_copy, module.forward)
        if type(module) is nn.Linear and "forward" not in vars(module):
            return _linear_forward(module, known)
        return partial(_intercepted, _use_fastest, module.forward)

    return overridden({module: {"forward": forward(module)} for module in modules})


def tokens_per_call(batch_tokens: int, device: torch.device, fused_length: int = 0) -> int:
    """How many tokens to give a block at once.

    Fused attention is faster on many of a row's tokens, which outweighs the caches in a long row.
    """
    if device.type != "cpu" or not _enabled() or fused_length > batch_tokens:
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


def _linear_forward(
    module: nn.Linear, known: dict[Any, dict[Any, kernels.Kernel]]
) -> Callable[[Tensor], Tensor]:
    """`_linear` for one module. What depends on its weight alone is worked out only once."""
    own, weight = module._parameters, module.weight
    if not _suits_kernels(weight):
        return module.forward
    kernel_for = known[weight.shape, weight.stride(), weight.dtype]

    def forward(input: Tensor) -> Tensor:
        # A hook may put another weight in its place before each call, as pruning does.
        if own.get("weight") is not weight or torch.is_grad_enabled():
            return _linear(input, module.weight, module.bias)
        bias = own["bias"] if "bias" in own else module.bias  # noqa: SIM401
        if (key := (input.shape, input.dtype, torch.is_autocast_enabled("cpu"))) not in kernel_for:
            kernel_for[key] = _kernel(input, weight, bias)
        return kernel_for[key](input, weight, bias)

    return forward


def _intercepted(
    rule: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with _Intercept(rule):
        return forward(*args, **kwargs)


def _skip_weight_copy(func: Callable[..., Any], *args: Any) -> Any:
    """HookedTransformer copies `W.T` on every call, but products read it as fast where it lies."""
    is_matrix = func is Tensor.contiguous and args[0].ndim == 2
    return args[0] if is_matrix and isinstance(args[0]._base, torch.nn.Parameter) else func(*args)


def _use_fastest(func: Callable[..., Any], *args: Any) -> Any:
    if func is functional.linear:
        return _linear(*args)
    if func is torch.addmm and args[0].shape == args[2].shape[1:]:
        return _linear(args[1], args[2].T, args[0])
    return _skip_weight_copy(func, *args)


def _multiply_in_float32(func: Callable[..., Any], *args: Any) -> Any:
    """This covers attention's products. `_linear` converts the factors of linear layers."""
    if func in _MATMULS and args[0].ndim > 2 and args[1].ndim > 2 and args[0].dtype in HALF:
        return func(args[0].float(), args[1].float()).to(args[0].dtype)
    return _use_fastest(func, *args)


@cache
def _is_emulated(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, on the fastest kernel."""
    kernel = _kernel(x, weight, bias)
    if kernel is not functional.linear and x.requires_grad and torch.is_grad_enabled():
        return _FrozenLinear.apply(x, weight, bias)
    return kernel(x, weight, bias)


def _kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> kernels.Kernel:
    if not _may_leave_default(x, weight, bias):
        return functional.linear
    return _widened_linear if x.dtype in HALF else kernels.fastest(weight, _n_tokens(x))


def _widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _linear(*map(widened, (x, weight, bias))).to(x.dtype)


def _n_tokens(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def _suits_kernels(weight: Tensor) -> bool:
    """A quantised weight is a tensor of another class."""
    usual = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.ndim == 2
    return usual and weight.numel() >= kernels.MIN_WEIGHTS


def _suits_weight(x: Tensor, weight: Tensor) -> bool:
    usual = x.dtype == weight.dtype and x.is_cpu and x.ndim > 1 and x.numel() > 0
    return usual and not torch.is_autocast_enabled("cpu")


def _may_leave_default(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not (_suits_kernels(weight) and _suits_weight(x, weight)):
        return False
    # The other kernels give no gradient for a weight.
    if torch.is_grad_enabled() and any(w is not None and w.requires_grad for w in (weight, bias)):
        return False
    if x.dtype == torch.float32:
        return True
    return _is_emulated(x.dtype) and _n_tokens(x) >= _MIN_TOKENS


class _FrozenLinear(torch.autograd.Function):
    """A product whose gradient reaches its input only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        # A kernel may return a view, which autograd would forbid a hook to write to in place.
        return _linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _linear(grads[0].contiguous(), ctx.saved_tensors[0].T), None, None
