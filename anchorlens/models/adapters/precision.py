"""Runs the last norm and the unembedding of a half-precision model in fp32.

GPT-2's logits lie near -100, where bf16 rounds to steps of 0.5. Most effects are smaller than that.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anchorlens.models.modules import overridden

HALF = (torch.bfloat16, torch.float16)
#: The first compute capability with bf16 in hardware. `torch.cuda.is_bf16_supported()` will not do,
#: because it also counts emulation, as on a T4 or V100.
BF16_CAPABILITY = 8
# These refuse to mix dtypes. All other arithmetic promotes to fp32 by itself.
_NEED_ONE_DTYPE = (
    functional.layer_norm, functional.rms_norm, torch.layer_norm, torch.rms_norm, torch.addmm,
    torch.matmul, torch.einsum, Tensor.matmul, Tensor.__matmul__,
)  # fmt: skip
_CASTS = (Tensor.to, Tensor.type, Tensor.type_as)
# How many weights are converted to fp32 at a time: 4 MB to suit a CPU's cache, and 256 MB on a GPU.
_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**26


@contextmanager
def float32_from(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Compute in fp32 from the first call of any of the modules, until the block ends."""
    stack, entered = ExitStack(), False

    def widen(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal entered
        if not entered:
            stack.enter_context(_Float32Mode())
            entered = True
        return forward(*map(widened, args), **kwargs)

    with overridden({m: {"forward": partial(widen, m.forward)} for m in modules}), stack:
        yield


class _Float32Mode(TorchFunctionMode):
    """Converts half-precision operands to fp32, and skips casts from fp32 back to half."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return _linear(*args, **kwargs)
        if func in _NEED_ONE_DTYPE:
            return func(*map(widened, args), **{key: widened(x) for key, x in kwargs.items()})
        result = func(*args, **kwargs)
        if func in _CASTS and args[0].dtype == torch.float32 and _is_half(result):
            return args[0].to(result.device)
        return result


def widened(value: Any) -> Any:
    """A half-precision tensor in fp32, and anything else as it is."""
    return value.float() if _is_half(value) else value


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF


def _linear(
    input: Float[Tensor, "*batch d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*batch d_out"]:
    """`linear` on a few rows of the weight at a time. All of them may take gigabytes in fp32."""
    if _has_bfloat16_cores(weight) and not (torch.is_grad_enabled() and weight.requires_grad):
        product = _WideProduct.apply(input.float().reshape(-1, input.shape[-1]), weight.T)
        product = product if bias is None else product + bias
        return product.view(*input.shape[:-1], len(weight))
    size = max(1, (_CPU_CHUNK if weight.is_cpu else _GPU_CHUNK) // weight.shape[1])
    x, result = input.float(), input.new_empty(*input.shape[:-1], len(weight), dtype=torch.float32)
    for start in range(0, len(weight), size):
        part = slice(start, start + size)
        shift = None if bias is None else bias[part].float()
        result[..., part] = functional.linear(x, weight[part].float(), shift)
    return result


def _has_bfloat16_cores(weight: Tensor) -> bool:
    usual = weight.dtype == torch.bfloat16 and type(weight) in (Tensor, nn.Parameter)
    on_nvidia = usual and weight.is_cuda and torch.version.hip is None
    return on_nvidia and torch.cuda.get_device_capability(weight.device)[0] >= BF16_CAPABILITY


class _WideProduct(torch.autograd.Function):
    """An fp32 matrix times a frozen bf16 one, on a GPU's tensor cores, which add up in fp32.

    The first is taken as the sum of two bf16 matrices. That keeps 16 of its bits, where the model
    has kept 8, and is several times faster than converting the weight.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        high = x.bfloat16()
        low = (x - high).bfloat16()
        product = torch.mm(high, weight, out_dtype=torch.float32)
        return product.add_(torch.mm(low, weight, out_dtype=torch.float32))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _WideProduct.apply(grads[0], ctx.saved_tensors[0].T), None
