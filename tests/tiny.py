"""Tiny random models: a `HookedTransformer` under TransformerLens 3.9, and a bridge under 4.x."""

from functools import cache
from importlib.metadata import version

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

HOOKED = version("transformer-lens").startswith("3.")
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = (
    "Q: What is the capital of Peru? A: Lima. Who was the producer of it? In what country is "
    "Rome? New York, New Delhi, Rio de Janeiro and Paris. I don't know. user assistant system"
)
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    # Wide enough that attention is far from uniform, so that every edit shows.
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2}
GEMMA = GROUPED | {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 4}
LAYER_TYPES = ["sliding_attention", "full_attention", "sliding_attention"]
FAMILIES = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4, "head_dim": 8},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 8},
    "gemma2": GEMMA | {"final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"layer_types": LAYER_TYPES},
    "gpt2": {},
    "gpt_neox": {},
    "phi3": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3_moe": GROUPED
    | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def slow(*cases):
    """Cases for `parametrize` that run only with the slow tests."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@cache
def _vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer.to_str()


def tiny_tokenizer(chat=False):
    """Byte-level, so it reads any text. Like SmolLM2's, it pads with a token that is also real."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()),
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        add_bos_token=True,
        chat_template=CHAT if chat is True else chat or None,
    )
    # TransformerLens 3.9 would otherwise try to load it again by name.
    tokenizer.init_kwargs |= {"name_or_path": "", "add_bos_token": True}
    return tokenizer


def tiny_module(family="llama", seed=0, **overrides):
    """The transformers model."""
    settings = SHAPE | {"vocab_size": len(tiny_tokenizer())} | FAMILIES[family] | overrides
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        module = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return module.eval()


def save_tiny(folder, family="llama", chat=False, **overrides):
    """Write a folder that `load_model` opens."""
    tiny_module(family, **overrides).save_pretrained(folder)
    tiny_tokenizer(chat).save_pretrained(folder)
    return folder


def tiny_bridge(family="llama", chat=False, dtype=torch.float32, **overrides):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    module = tiny_module(family, **overrides).to(dtype)
    return build_bridge_from_module(
        module, type(module).__name__, hf_config=module.config, tokenizer=tiny_tokenizer(chat)
    )


def tiny_hooked(family="llama", chat=False, dtype=torch.float32, seed=0, **overrides):
    """A `HookedTransformer` with the features that set the family apart."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    shape = SHAPE | FAMILIES[family] | overrides
    n_layers, d_head = (
        shape["num_hidden_layers"],
        shape["hidden_size"] // shape["num_attention_heads"],
    )
    rotary = {"positional_embedding_type": "rotary", "rotary_dim": d_head}
    llama = rotary | {"act_fn": "silu", "normalization_type": "RMS", "gated_mlp": True}
    local = {"use_local_attn": True, "window_size": 4, "attn_types": ["local"] * n_layers}
    gemma = llama | local | {"use_normalization_before_and_after": True}
    gemma |= {"attn_types": (["local", "global"] * n_layers)[:n_layers]}
    experts = llama | {"num_experts": 3, "experts_per_token": 2}
    features = {
        "mistral": llama | local,
        "qwen3": llama | {"use_qk_norm": True},
        "gemma2": gemma | {"attn_scores_soft_cap": 5.0, "output_logits_soft_cap": 3.0},
        "gemma3_text": gemma | {"use_qk_norm": True, "rotary_base_local": 100},
        "gpt2": {"act_fn": "gelu_new"},
        "gpt_neox": rotary | {"act_fn": "gelu", "rotary_dim": 4, "parallel_attn_mlp": True},
        "mixtral": experts,
        "qwen3_moe": experts | {"use_qk_norm": True},
    }.get(family, llama)
    config = HookedTransformerConfig(
        n_layers=n_layers,
        d_model=shape["hidden_size"],
        d_head=d_head,
        n_heads=shape["num_attention_heads"],
        n_key_value_heads=shape.get("num_key_value_heads"),
        d_mlp=shape["intermediate_size"],
        d_vocab=shape.get("vocab_size", len(tiny_tokenizer())),
        n_ctx=shape["max_position_embeddings"],
        initializer_range=shape["initializer_range"],
        device="cpu",
        dtype=dtype,
        seed=seed,
        **features,
    )
    model = HookedTransformer(config)
    # The class reloads a tokenizer by its name, which this one lacks.
    model.tokenizer = tiny_tokenizer(chat)
    return model


def tiny_model(family="llama", **overrides):
    """A model of the class that users of the installed TransformerLens hold."""
    return (tiny_hooked if HOOKED else tiny_bridge)(family, **overrides)
