"""What Gemma 4's checkpoints call our weights."""

from pallasite.model.families import gemma

MODULES = {
    **gemma.GEMMA2.modules,
    "query": ("layers.{}.self_attn.q_proj",),
    "query_and_key": ("layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj"),
    "stream_scale": ("layers.{}.layer_scalar",),
    "dense_out_norm": ("layers.{}.post_feedforward_layernorm_1",),
    "router_norm": ("layers.{}.router.scale",),
    "router": ("layers.{}.router.proj",),
    "share_scales": ("layers.{}.router.per_expert_scale",),
    "experts_norm": ("layers.{}.pre_feedforward_layernorm_2",),
    "experts_in": ("layers.{}.experts.{expert}.gate_proj", "layers.{}.experts.{expert}.up_proj"),
    "experts_out": ("layers.{}.experts.{expert}.down_proj",),
    "experts_out_norm": ("layers.{}.post_feedforward_layernorm_2",),
    "per_layer_embedding": ("embed_tokens_per_layer",),
    "per_layer_projection": ("per_layer_model_projection",),
    "per_layer_norm": ("per_layer_projection_norm",),
    "per_layer_gate": ("layers.{}.per_layer_input_gate",),
    "per_layer_out": ("layers.{}.per_layer_projection",),
    "per_layer_out_norm": ("layers.{}.post_per_layer_input_norm",),
}
STACKED_EXPERTS = {"experts_in": "layers.{}.experts.gate_up_proj", "experts_out": "layers.{}.experts.down_proj"}
BARE_TENSORS = (".layer_scalar", ".router.scale", ".per_expert_scale")  # whose names do not end in ".weight"
UNUSED_TENSORS = (".k_proj.weight", ".v_proj.weight", ".k_norm.weight")  # of layers that borrow their cache
OTHER_PARTS = ("vision_tower.", "embed_vision.", "audio_tower.", "embed_audio.")
