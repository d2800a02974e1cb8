"""A small tokenizer.json in the shape of Llama 2's, the settings that are published beside such files, and texts."""

import tiny

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
TEXTS = ["a dog", " a dog", "  a", "<s>a dog", "<s> a dog</s><s>dog", "a</s> a", "a </s>\na 🐕"]
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
# By name: the model's type, and its tokenizer_config.json.
SETTINGS = {
    "legacy": ("llama", LLAMA | {"legacy": True}),
    "not_legacy": ("llama", LLAMA | {"legacy": False}),
    "unstated": ("llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": None, "add_prefix_space": None}),
    "absent": ("llama", LLAMA),
    "no_prefix": ("llama", LLAMA | {"legacy": True, "add_prefix_space": False}),
    "generic_class": ("llama", {"tokenizer_class": "PreTrainedTokenizerFast", "legacy": False}),
    "no_class": ("llama", {"legacy": False}),
    "mistral": ("mistral", LLAMA | {"legacy": False}),
    "mixtral": ("mixtral", LLAMA | {"legacy": False}),
    "phi3": ("phi3", LLAMA | {"legacy": False}),
}


def write(folder, name):
    model_type, config = SETTINGS[name]
    merges = [(SPACE, "a"), ("d", "o"), ("do", "g"), (SPACE, "dog"), (SPACE, SPACE), (SPACE, "<")]
    specials = ["<unk>", "<s>", "</s>"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), SPACE, *"adog<", *map("".join, merges)]
    prepend = {"type": "Prepend", "prepend": SPACE}
    to_pieces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    to_text = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    spec = {
        "version": "1.0",
        "added_tokens": [tiny.added_token(id, content) for id, content in enumerate(specials)],
        "normalizer": {"type": "Sequence", "normalizers": [prepend, to_pieces]},
        "pre_tokenizer": None,
        "post_processor": tiny.bos_processor(1),
        "decoder": {"type": "Sequence", "decoders": [to_text, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": {piece: id for id, piece in enumerate(pieces)},
            "merges": [" ".join(merge) for merge in merges],
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    tiny.write_json(folder / "tokenizer.json", spec)
    tiny.write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"} | config)
    tiny.write_json(folder / "config.json", {"model_type": model_type})
    return folder
