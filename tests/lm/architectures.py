"""A tiny stock model of each architecture that the docs name, and the path that it takes."""

import torch
from transformers import AutoConfig

from scl_hf.lm.loading import auto_class
from tests import tiny

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.3}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.3}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
LATENT |= {"num_key_value_heads": 4, "head_dim": 4}
WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_NET = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
GEMMA4 = WINDOW | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 258}
GEMMA4 |= {"final_logit_softcapping": 3.0}
EYE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EYE |= {"image_size": 28, "patch_size": 14}
QWEN_EYE = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}

FAST = {
    **{name: {} for name in ("cohere", "gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "olmo2")},
    **{name: {} for name in ("phi3", "qwen2", "qwen3", "smollm3", "glm4", "gpt2", "gpt_neox", "phi", "ministral3")},
    "cohere2": WINDOW,
    "deepseek_v3": ROUTED | LATENT,
    "falcon": {"head_dim": None},
    "gemma3": {"text_config": WINDOW, "vision_config": EYE, "mm_tokens_per_image": 4},
    "gemma4_text": GEMMA4,
    "glm4_moe": ROUTED,
    "gpt_oss": LOCAL_EXPERTS | WINDOW,
    "granitemoe": LOCAL_EXPERTS,
    "ministral": WINDOW,
    "mistral3": {"text_config": {"model_type": "mistral"}, "vision_config": EYE | {"model_type": "pixtral"}},
    "mixtral": LOCAL_EXPERTS,
    "olmo3": WINDOW,
    "olmoe": EXPERTS,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "qwen3_moe": EXPERTS,
    "starcoder2": {},
}
GENERAL = {
    "bloom": {},
    "jamba": EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": LOCAL_EXPERTS | {"intermediate_size_mlp": 48, "attention_chunk_size": 6},
    "mamba": {"state_size": 4},
    "qwen3_5": {"text_config": DELTA_NET, "vision_config": QWEN_EYE},
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16},
}
ALL = FAST | GENERAL


def backbone(name):
    settings = dict(ALL[name])
    text = tiny.settings(name, **settings.pop("text_config", settings))
    text = {key: value for key, value in text.items() if key != "head_dim" or value}
    multimodal = "vision_config" in settings
    config = AutoConfig.for_model(name, **(settings | {"text_config": text} if multimodal else text))
    torch.manual_seed(0)
    return auto_class(config, name).from_config(config).eval()
