"""The shorter forms give transformers' own numbers, and never replace a user's function."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from anchorlens.models.adapters import attention_kernels, precision
from anchorlens.models.adapters.shorter_forms import shorter_forms
from anchorlens.models.modules import overridden
from tests.core.oracle import close, ragged_batch
from tests.tiny import tiny_module

TOKENS = ragged_batch().tokens


def replaced(module):
    return {type(part).__name__ for part in shorter_forms(list(module.modules()))}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"LlamaRMSNorm", "LlamaAttention"}),
        ("qwen3", {"Qwen3RMSNorm", "Qwen3Attention"}),
        ("gemma2", {"Gemma2Attention"}),  # Its norm adds one to the weight.
        ("gpt_neox", set()),  # It rotates only a part of each head.
        ("gpt2", {"NewGELUActivation"}),
    ],
)
@pytest.mark.parametrize("gradients", [False, True])
def test_only_copies_of_the_same_code_are_replaced(family, expected, gradients):
    module = tiny_module(family)
    assert replaced(module) == expected
    with torch.set_grad_enabled(gradients):
        logits = module(TOKENS).logits
        with overridden(shorter_forms(list(module.modules()))):
            close(module(TOKENS).logits.detach(), logits.detach())


@pytest.mark.parametrize("dtype", precision.HALF)
def test_gpt2_rounds_in_half_precision_as_transformers_does(dtype):
    module = tiny_module("gpt2").to(dtype)
    logits = module(TOKENS).logits
    with overridden(shorter_forms(list(module.modules()))):
        assert torch.equal(module(TOKENS).logits, logits)


def test_a_function_that_the_user_has_replaced_stays(monkeypatch):
    module = tiny_module()
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x)
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda _, x: x)
    assert not replaced(module)


@pytest.mark.parametrize(
    ("n_queries", "n_keys"), [(1, 9), (300, 300), (257, 400), (40, 700), (800, 900)]
)
def test_attention_without_a_mask_equals_that_with_one(n_queries, n_keys):
    generator = torch.Generator().manual_seed(0)
    shapes = [(4, n_queries), (4, n_queries), (2, n_keys), (2, n_keys)]
    slope, *inputs = (torch.randn(1, *shape, 8, generator=generator) for shape in shapes)
    q, k, v = (x.requires_grad_() for x in inputs)
    visible = torch.ones(1, 1, n_keys, n_keys).tril().bool()[:, :, -n_queries:]

    def with_gradients(z):
        return z.detach(), *torch.autograd.grad(z, inputs, slope)

    found = with_gradients(attention_kernels.causal(q, k.flip(2), v.flip(2), 2.0))
    expected = with_gradients(attention_kernels.masked(q, k, v, visible, 2.0))
    for pair in zip(found, expected, strict=True):
        close(*pair)


@pytest.mark.parametrize("shape", [(2, 5), (0,), ()])
def test_a_product_on_bfloat16_cores_keeps_the_precision_of_its_input(monkeypatch, shape):
    def mm(x, weight, out_dtype):  # As on CUDA.
        assert x.dtype == weight.dtype == torch.bfloat16
        return x.to(out_dtype) @ weight.to(out_dtype)

    monkeypatch.setattr(precision, "_has_bfloat16_cores", lambda _: True)
    monkeypatch.setattr(torch, "mm", mm)
    generator = torch.Generator().manual_seed(0)
    x, weight, slope = (torch.randn(s, generator=generator) for s in [(*shape, 64), (9, 64), (9,)])
    found = precision._linear(x.requires_grad_(), weight := weight.bfloat16(), slope.bfloat16())
    (found * slope).sum().backward()
    close(found.detach(), x.detach() @ weight.float().T + slope.bfloat16(), 2e-4)
    close(x.grad, (slope @ weight.float()).expand_as(x), 2e-4)
