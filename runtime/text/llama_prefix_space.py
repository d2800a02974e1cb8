"""Where a Llama-2-style tokenizer puts the space that SentencePiece adds before a text.

Such a tokenizer.json adds one after every special token too, whatever tokenizer_config.json says. transformers
overrules the file with the config's `legacy` and `add_prefix_space`, and so do we.
"""

import json

from pallasite.runtime.text.tokenizer_config import TokenizerConfig

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def with_configured_prefix_space(source: str, config: TokenizerConfig) -> str:
    """From and to the text of a tokenizer.json."""
    is_llama_class = config.values.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not is_llama_class or config.model_type not in ("llama", None):  # for Mistral and Phi-3, the file decides
        return source
    spec = json.loads(source)
    if not spec["model"].get("byte_fallback"):  # byte-level vocabularies, such as DeepSeek's, name the class too
        return source
    decoders: list[dict[str, object]] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if config.values.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if config.values.get("legacy") else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    spec["normalizer"] = None
    spec["pre_tokenizer"] = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    spec["decoder"] = {"type": "Sequence", "decoders": decoders}
    return json.dumps(spec)
