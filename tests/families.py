"""A tiny random model of each decoder-only family that the installed TransformerLens loads."""

# ruff: noqa: E501, PIE800

import inspect

import torch
import transformers
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers.models.auto import modeling_auto

WINDOW, LAYERS, WIDTH = 6, 4, 32
# A value for each setting of a config that has it.
SMALL = {
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "lru_width"], WIDTH),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"], LAYERS),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_global_key_value_heads"], 2),
    **dict.fromkeys(["head_dim", "global_head_dim", "kv_channels", "query_pre_attn_scalar"], 8),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "intermediate_size_mlp", "ffn_hidden_size"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["shared_intermediate_size", "moe_shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k"], 2),
    **dict.fromkeys(["n_group", "topk_group", "n_groups", "first_k_dense_replace"], 1),
    **dict.fromkeys(["sliding_window", "window_size", "attention_chunk_size"], WINDOW),
    **dict.fromkeys(["attention_window_size", "index_topk"], WINDOW),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "max_seq_len"], 256),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 400),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "o_lora_rank", "index_head_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"], 4),
    **dict.fromkeys(["v_head_dim", "hidden_size_per_layer_input", "laurel_rank"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_state"], 8),
    **dict.fromkeys(["state_size", "ssm_state_size", "mamba_chunk_size", "chunk_size"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "index_n_heads"], 4),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "n_mamba_heads"], 4),
    **dict.fromkeys(["mamba_d_head", "mamba_head_dim"], 16),
    **{"mamba_d_ssm": 64, "max_window_layers": 2, "use_sliding_window": True, "o_groups": 2},
    **{"pad_token_id": 2, "bos_token_id": 0, "eos_token_id": 2, "num_kv_shared_layers": 0},
    # Wide enough that attention is far from uniform, so that every edit shows.
    **dict.fromkeys(["initializer_range", "init_std"], 0.2),
}  # fmt: skip
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
SHARED_KEYS = ALTERNATING | {"num_kv_shared_layers": 2}
LATENT = {"num_key_value_heads": 4, "head_dim": 4}
SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
}
# What a family needs beyond that, by the `model_type` of its text config.
OWN = {
    **dict.fromkeys(["gemma3_text", "cohere2", "olmo3", "exaone4", "afmoe"], ALTERNATING),
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], SHARED_KEYS),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "youtu", "glm4_moe_lite"], LATENT),
    **dict.fromkeys(["minicpm3"], LATENT),
    **dict.fromkeys(["qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text", "glm4v_text"], SECTIONS),
    "gemma3n_text": SHARED_KEYS | {"activation_sparsity_pattern": [0.0] * LAYERS},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 3, "<image>": 4}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 8, "attn_resolutions": []},
    # With few heads, the indexer has ties, which it breaks differently in a padded row.
    "glm_moe_dsa": LATENT | {"index_n_heads": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "mamba2": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1, 3]},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "rope"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "use_mamba_kernels": False},
}  # fmt: skip


def decoder_classes():
    """The classes that transformers itself ships. Families with remote code are not among them."""
    generating = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
    names = sorted(generating & set(SUPPORTED_ARCHITECTURES))
    return [
        name for name in names if not getattr(transformers, name).config_class().is_encoder_decoder
    ]


def _shrunk(kind, default, **overrides):
    known = {*inspect.signature(kind.__init__).parameters, *kind.attribute_map}
    settings = {name: value for name, value in SMALL.items() if name in known}
    for name in kind.sub_configs:
        if isinstance(inner := getattr(default, name, None), transformers.PretrainedConfig):
            settings[name] = _shrunk(type(inner), inner)
    if "out_hidden_size" in known:
        settings["out_hidden_size"] = WIDTH
    return kind(**settings | OWN.get(kind.model_type, {}) | overrides)


def family_module(name, dtype=torch.float32, **overrides):
    """The transformers model of a class."""
    kind = getattr(transformers, name)
    config = _shrunk(kind.config_class, kind.config_class(), **overrides)
    with torch.device("meta"):
        size = sum(weight.numel() for weight in kind._from_config(config).parameters())
    assert size < 5e7, f"{name} has a large setting that SMALL lacks."
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind._from_config(config, attn_implementation="eager", dtype=dtype).eval()


def family_bridge(name, dtype=torch.float32, **overrides):
    module = family_module(name, dtype, **overrides)
    return build_bridge_from_module(module, name, hf_config=module.config).eval()
