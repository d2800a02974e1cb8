"""config.json: each way of saying a thing gives the same model, and what cannot be honoured is refused by name."""

import re

import pytest
from fixtures import cases

from pallasite.model.errors import CheckpointError
from pallasite.model.families import FAMILIES, family_of
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.unknown_settings import refuse_unknown_settings


def read(values):
    settings = CheckpointConfig(values)
    family = family_of(settings)
    config = family.read_config(settings)
    refuse_unknown_settings(settings, family.unused_settings)
    return config


def windows(values):
    return [layer.mixer.spec.window for layer in read(values).layers]


def without(values, *names):
    return {name: value for name, value in values.items() if name not in names}


@pytest.mark.parametrize("name", cases.CASES)
def test_config_as_transformers_5_saves_it_gives_the_same_model(name):
    """That form states every default, so this checks ours too."""
    assert read(cases.expected(name)["saved_config"]) == read(cases.CASES[name])


def test_every_model_type_is_among_the_cases():
    saved = [cases.expected(name)["saved_config"] for name in cases.CASES]
    assert {config["model_type"] for config in (*cases.CASES.values(), *saved)} == set(FAMILIES)


def test_multimodal_gemma_states_only_what_differs_from_the_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    config = read(
        {"model_type": "gemma3", "text_config": text | {"rope_scaling": {"rope_type": "linear", "factor": 8}}}
    )
    local, full = config.layers[4:6]
    assert (config.vocab_size, config.context_length, config.head.tied) == (262_208, 131_072, True)
    assert (full.mixer.spec.heads, full.mixer.spec.kv_heads, full.mixer.spec.head_size) == (8, 4, 256)
    assert [index for index, layer in enumerate(config.layers) if not layer.mixer.spec.window] == [5, 11, 17, 23, 29]
    assert local.mixer.rotary.frequencies[64] == pytest.approx(1e4**-0.5)
    assert full.mixer.rotary.frequencies[64] == pytest.approx(1e6**-0.5 / 8)


def test_null_switches_a_window_or_cap_off_but_absence_does_not():
    mistral, gemma = cases.CASES["mistral"], cases.CASES["gemma2"]
    assert windows(mistral | {"sliding_window": None}) == [None, None]
    assert windows(without(mistral, "sliding_window")) == [4096, 4096]
    assert windows(without(cases.CASES["mixtral"], "sliding_window")) == [None, None]
    assert read(gemma | {"final_logit_softcapping": None}).head.soft_cap is None
    assert read(without(gemma, "final_logit_softcapping")).head.soft_cap == 30


def test_yarn_added_by_hand_lengthens_the_context_and_keeps_the_base():
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}}
    config = read(cases.expected("qwen3")["saved_config"] | yarn)
    assert config == read(cases.CASES["qwen3"] | yarn)
    assert config.context_length == 2048


@pytest.mark.parametrize(
    ("name", "harmless"),
    [
        ("llama3", {"pretraining_tp": 2, "attention_dropout": 0.1, "_flash_attn_2_enabled": True, "top_k": 50}),
        ("llama3", {"unsloth_version": "2025.1", "clip_qkv": None, "logit_scale": 1.0, "use_mrope": False}),
        ("mixtral", {"router_aux_loss_coef": 0.02, "router_jitter_noise": 0.01, "output_router_logits": True}),
        ("qwen3_moe", {"use_qk_norm": True, "shared_expert_intermediate_size": 0, "max_window_layers": 62}),
        ("gemma2", {"sliding_window_size": 4096, "cache_implementation": "hybrid", "_sliding_window_pattern": 2}),
        ("phi3", {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "resid_pdrop": 0.1}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 4096, "hidden_act": "silu"}),
        ("gpt2", {"attn_pdrop": 0.1, "summary_activation": "tanh", "reorder_and_upcast_attn": True, "n_ctx": 1024}),
    ],
)
def test_settings_for_training_and_for_other_tools_change_nothing(name, harmless):
    assert read(cases.CASES[name] | harmless) == read(cases.CASES[name])


def test_only_gemma_and_gpt_oss_need_more_range_than_float16():
    assert {name for name in cases.FAMILIES if read(cases.CASES[name]).overflows_float16} == {
        name for name in cases.FAMILIES if name.startswith(("gemma", "gpt_oss"))
    }


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("llama3", {"model_type": "bloom"}, "model_type='bloom'; Pallasite runs "),
        ("llama3", {"architectures": ["LlamaForSequenceClassification"]}, "architectures="),
        ("llama3", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping=30.0; Pallasite does not know"),
        ("llama3", {"scale_emb": 12}, "scale_emb=12"),
        ("mistral", {"use_qk_norm": True}, "use_qk_norm=True"),
        ("gemma3", {"text_config": {"residual_multiplier": 0.2}}, "text_config.residual_multiplier=0.2"),
        ("llama3", {"is_causal": False}, "is_causal=False"),
        ("llama3", {"hidden_act": "relu2"}, "hidden_act='relu2'"),
        ("llama3", {"rms_norm_eps": float("nan")}, "rms_norm_eps=nan"),
        ("llama3", {"num_key_value_heads": 4}, "num_key_value_heads=4"),
        ("llama3", {"head_dim": 25}, "head_dim=25"),
        ("llama3", {"rope_theta": 1}, "rope_theta=1"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama3", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling.type='dynamic'"),
        ("llama3", {"rope_scaling": {"type": "linear"}}, "lacks rope_scaling.factor"),
        ("llama3", {"rope_scaling": {"factor": 2.0}}, "lacks rope_scaling.rope_type"),
        ("qwen3", {"rope_parameters": {"rope_type": "longrope"}}, "lacks rope_parameters.short_factor"),
        ("phi3", {"partial_rotary_factor": 0.25}, "partial_rotary_factor=0.25"),
        ("phi3", {"lm_head_bias": True}, "lm_head_bias=True"),
        ("olmo2", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers=[1]"),
        ("llama3", {"rope_scaling": {"llama_4_scaling_beta": 0.1}}, "rope_scaling.llama_4_scaling_beta=0.1"),
        ("llama3", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config="),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "text_config.model_type='mistral4'"),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config.1="),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "num_kv_shared_layers=4"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("qwen3", {"rope_parameters": {"mrope_section": [4, 4, 4]}}, "rope_parameters.mrope_section="),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config="),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types="),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types="),
        ("mistral", {"sliding_window": 0}, "sliding_window=0"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok=6"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3", {"text_config": {"attn_logit_softcapping": 50.0}}, "text_config.attn_logit_softcapping=50.0"),
        ("gemma3_text", {"sliding_window": None}, "lacks sliding_window"),
        ("mpt", {"no_bias": False}, "no_bias=False"),
        ("mpt", {"logit_scale": "inv_sqrt_d_model"}, "logit_scale="),
        ("mpt", {"norm_type": "rmsnorm"}, "norm_type='rmsnorm'"),
        ("mpt", {"ffn_config": {"ffn_type": "mptglu"}}, "ffn_config.ffn_type='mptglu'"),
        ("mpt", {"attn_config": {"alibi": False}}, "attn_config.alibi=False"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "attn_config.qk_ln=True"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "attn_config.prefix_lm=True"),
        ("mpt", {"attn_config": {"attn_type": "multiquery_attention"}}, "attn_config.attn_type="),
    ],
)
def test_setting_that_cannot_be_honoured_is_refused_by_name(name, change, named):
    with pytest.raises(CheckpointError, match=re.escape(named)):
        read(cases.CASES[name] | change)
