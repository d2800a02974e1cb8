"""A Llama-architecture checkpoint as a float16 GGUF file, for engines to be timed on."""

import json
from pathlib import Path

import gguf
from safetensors.numpy import load_file

from pallasite.model.checkpoints.hub import weight_files
from pallasite.model.checkpoints.loading import Blueprint


def write_gguf(model: str, path: Path) -> None:
    """The prompts are token ids and only the time is kept, so rotary pairs and text splitting may be wrong."""
    blueprint = Blueprint.find(model)
    config = blueprint.config
    [spec] = config.attention_specs
    writer = gguf.GGUFWriter(path, "llama")
    add_vocabulary(writer, blueprint.folder, config.vocab_size)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.width)
    writer.add_block_count(len(config.layers))
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_layer_norm_rms_eps(config.head.norm.eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(config.layers))
    for file in weight_files(blueprint.folder):
        for name, tensor in load_file(file).items():
            writer.add_tensor(names.get_name(name, (".weight",)), tensor.astype("f4" if tensor.ndim == 1 else "f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """It counts in the time and the memory of loading."""
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    spellings = {id: spelling for spelling, id in spec["model"]["vocab"].items()}
    spellings |= {token["id"]: token["content"] for token in spec["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([spellings.get(id, f"[PAD{id}]") for id in range(size)])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
