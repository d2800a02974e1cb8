"""Tiny random checkpoints of awkward sizes, which load and compile in a moment."""

import json
import zlib

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
TEMPLATE_WITH_TOOLS = "{% for tool in tools or [] %}[tool] {{ tool.function.name }}{% endfor %}" + TEMPLATE
LLAMA = {
    "model_type": "llama",
    "vocab_size": 270,  # more rows than the tokenizer has tokens
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 640,
    "eos_token_id": EOS,
}


def write_json(path, content):
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def added_token(id, content):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, "special": True, **flags}


def bos_processor(id):
    text = {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [id], "tokens": ["<s>"]}},
    }


def write_tokenizer(folder):
    """Token i is byte i, and every text begins with BOS."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte if byte in printable else 256 + others.index(byte)): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    spec = {
        "version": "1.0",
        "added_tokens": [added_token(BOS, "<s>"), added_token(EOS, "</s>")],
        "pre_tokenizer": byte_level,
        "post_processor": bos_processor(BOS),
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab | {"<s>": BOS, "</s>": EOS}, "merges": []},
    }
    write_json(folder / "tokenizer.json", spec)
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE})


def random_tensor(name, shape):
    """The same for the same name and shape, so that expected values can be kept without the weights."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    scaled = values / np.sqrt(shape[-1]) * 1.5 if len(shape) > 1 else values * 0.2 + name.endswith("weight")
    return scaled.astype(ml_dtypes.bfloat16)


def llama_tensors(config):
    width, mlp, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = (config["vocab_size"], width)
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": random_tensor(f"{name}.weight", shape) for name, shape in shapes.items()}


def write_checkpoint(folder, config, tensors, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    return folder


def write_llama(folder, shards=1, **changes):
    return write_checkpoint(folder, LLAMA | changes, llama_tensors(LLAMA | changes), shards)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_prompt(length, seed=0):
    return {"prompt_token_ids": np.random.RandomState(seed).randint(0, 256, length).tolist()}
