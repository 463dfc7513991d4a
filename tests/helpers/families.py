"""Tiny models of families other than Llama, with their inputs."""

import pytest
import torch
import transformers as tf

from models import HYBRID, MIXED, SMALL, tiny
from oracle import DEVICE

ROPES = [
    {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
    {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 2.0},
]
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 2,
}
# So many heads that no two tokens tie at a score of zero.
INDEXED = LATENT | {"index_topk": 8, "index_n_heads": 32, "index_head_dim": 16, "mlp_layer_types": ["dense"] * 2}
POOLED = HYBRID | {"layer_types": ["linear_attention", "full_attention"] * 2, "hc_count": 2, "hc_lowrank": 8}
POOLED |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
POOLED |= {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "shared_expert_intermediate_size": 16}
POOLED |= {"indexer_budget": 8, "indexer_compress_ratio": 4}
POOLED |= {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
IMAGE = 95
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
SHARED = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 96,
    "hidden_size_per_layer_input": 8,
}
# The second layer has no RoPE, sees every token, and scales its queries by their position.
CHUNKED = {"attention_chunk_size": 8, "no_rope_layers": [1, 0], "floor_scale": 4}
CHUNKED |= {"intermediate_size_mlp": 96, "num_local_experts": 2}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {},
    "phi3": {"sliding_window": 2048},
    "gemma2": MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": MIXED,
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "gemma3n_text": SHARED | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": SHARED | {"global_head_dim": 32},
    "qwen3_5_text": HYBRID,
    "llama4_text": CHUNKED,
    "cohere": {},
    "gpt2": {},
}
SHARED_BLOCK = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2, "mamba_d_state": 8}
SHARED_BLOCK |= {"head_dim": 32, "use_mamba_kernels": False}
HALF_SLIDING = {"layer_types": ["hybrid_sliding", "hybrid"], "sliding_window": 8, "moe_intermediate_size": 16}
# Families with layers that both attend and recur.
BOTH = {
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "zamba": SHARED_BLOCK,
    # Its scan clamps the time step and its decode step does not, so the two agree only under a low bound.
    "zamba2": SHARED_BLOCK | {"n_mamba_heads": 2, "chunk_size": 16, "use_mem_rope": True, "time_step_min": 1e-9},
    "zaya": HALF_SLIDING | {"num_experts": 2, "router_hidden_size": 16},
    "inkling_text": HALF_SLIDING
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 32, "n_routed_experts": 2}
    | {"num_experts_per_tok": 2, "rel_extent": 16},
}


def lora(**options):
    peft = pytest.importorskip("peft")
    return peft.LoraConfig(
        **{"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM", "init_lora_weights": False}
        | options
    )


def adapted(name="default", **options):
    return pytest.importorskip("peft").get_peft_model(tiny(), lora(**options), name).eval()


def deepseek(version="v3", **changes):
    return tiny(f"deepseek_{version}", **LATENT | changes)


def whole(ids):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def changed(ids, place):
    ids = ids.clone()
    ids[-1, place] = ids[-1, place] % 80 + 3
    return ids


def llava():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = tf.LlavaConfig(
        text_config=SMALL | {"model_type": "llama"},
        vision_config=vision | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8},
        image_token_index=IMAGE,
    )
    return tf.LlavaForConditionalGeneration(config).to(DEVICE).eval()


def qwen_vl(family):
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 2, "temporal_patch_size": 1}
    vision |= {"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {"window_size": 8}
    config = tf.AutoConfig.for_model(
        family, text_config=SMALL | {"rope_parameters": rope}, vision_config=vision, image_token_id=IMAGE
    )
    model = tf.AutoModelForImageTextToText.from_config(config).to(DEVICE).eval()
    model.generation_config.suppress_tokens = [IMAGE]
    return model


def with_image(ids, side, pixels=None):
    pixels = torch.randn(4 * side * side, 12, device=DEVICE) if pixels is None else pixels
    grid = torch.tensor([[1, 2 * side, 2 * side]], device=DEVICE)
    return whole(ids) | {"mm_token_type_ids": (ids == IMAGE).int(), "pixel_values": pixels, "image_grid_thw": grid}


def phi3():
    rope = LONGROPE | {"original_max_position_embeddings": 16}
    return tiny("phi3", original_max_position_embeddings=16, max_position_embeddings=64, rope_parameters=rope)
