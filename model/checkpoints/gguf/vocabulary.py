"""A GGUF file's tokens, as the tokenizer files and generation_config.json of a Hugging Face checkpoint."""

import json
import warnings
from enum import IntEnum
from typing import Any

from pallasite.model.checkpoints.gguf.metadata import Metadata
from pallasite.model.checkpoints.gguf.pre_tokenizers import BYTE_LEVEL, PRE_TOKENIZERS

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file states one end token, where generation_config.json had several, so llama.cpp knows the rest by spelling.
END_SPELLINGS = (
    *(
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
    ),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)
SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SAMPLING |= {"repetition_penalty": "penalty_repeat"}


class Kind(IntEnum):
    """Of a token. GGUF and SentencePiece number them alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._tokens = metadata.items("tokenizer.ggml.tokens", str)
        self._kinds = [Kind.NORMAL.value] * len(self._tokens)
        if metadata.find("tokenizer.ggml.token_type") is not None:
            self._kinds = metadata.items("tokenizer.ggml.token_type", int, len(self._tokens))
        # The converter pads the list to the embedding's height. Such ids must never be sampled.
        size = 1 + max((id for id, kind in enumerate(self._kinds) if kind != Kind.UNUSED), default=0)
        self._tokens, self._kinds = self._tokens[:size], self._kinds[:size]
        self._ids = {role: id for role, key in ROLES.items() if (id := self._stated_id(key)) is not None}
        self._added = {
            id: kind != Kind.USER_DEFINED  # whether it is special
            for id, kind in enumerate(self._kinds)
            if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED) and self._tokens[id]
        }
        self._added |= {id: True for id in self._ids.values() if self._kinds[id] == Kind.NORMAL and self._is_tag(id)}

    def files(self) -> dict[str, bytes]:
        config: dict[str, Any] = {role: self._tokens[id] for role, id in self._ids.items()}
        match self._metadata.get("tokenizer.ggml.model", ""):
            case "gpt2":
                files = {"tokenizer.json": _json(self._byte_level_spec())}
            case "gemma4":
                files = {"tokenizer.json": _json(self._character_level_spec())}
            case "llama":
                files = {"tokenizer.model": self._sentencepiece_model()}
                config |= self._sentencepiece_config()
            case _:
                self._metadata.refuse("tokenizer.ggml.model", "Pallasite reads gpt2, llama and gemma4 vocabularies")
        if templates := self._templates():
            config["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
        return files | {"tokenizer_config.json": _json(config), "generation_config.json": _json(self._generation())}

    def _byte_level_spec(self) -> dict[str, Any]:
        name = self._metadata.get("tokenizer.ggml.pre", "default")
        if name == "default":
            warnings.warn(
                f"{self._metadata.path} does not name its pre-tokenizer, so texts are split as GPT-2 splits them and "
                "answers may be worse; download a file that was converted after April 2024",
                stacklevel=1,
            )
            name = "gpt-2"
        if name not in PRE_TOKENIZERS:
            self._metadata.refuse("tokenizer.ggml.pre", f"Pallasite knows {', '.join(sorted(PRE_TOKENIZERS))}")
        way = PRE_TOKENIZERS[name]
        return self._bpe_spec(way.adds_bos, ignore_merges=way.ignores_merges) | {
            "normalizer": {"type": "NFC"} if way.composes else None,
            "pre_tokenizer": way.spec,
            "decoder": BYTE_LEVEL,
        }

    def _character_level_spec(self) -> dict[str, Any]:
        unescape = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
        return self._bpe_spec(adds_bos=True, byte_fallback=True) | {
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
            "decoder": {"type": "Sequence", "decoders": [unescape, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        }

    def _bpe_spec(self, adds_bos: bool, **settings: bool) -> dict[str, Any]:
        vocabulary = {token: id for id, token in enumerate(self._tokens)}
        merges = self._metadata.get("tokenizer.ggml.merges", list[str]())
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [{"id": id, "content": self._tokens[id], "special": self._added[id]} for id in sorted(self._added)]
        return {
            "version": "1.0",
            "added_tokens": [token | flags for token in added],
            "post_processor": self._post_processor(adds_bos),
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, **settings},
        }

    def _post_processor(self, adds_bos: bool) -> dict[str, Any] | None:
        defaults = {"bos_token": adds_bos, "eos_token": False}
        roles = [
            role for role, default in defaults.items() if self._metadata.get(f"tokenizer.ggml.add_{role}", default)
        ]
        ids = {role: self._ids[role] for role in roles if role in self._ids}
        if not ids:
            return None
        before, after = ([{"SpecialToken": {"id": role, "type_id": 0}}] if role in ids else [] for role in defaults)
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [*before, first, *after],
            "pair": [*before, first, second, *after],
            "special_tokens": {
                role: {"id": role, "ids": [id], "tokens": [self._tokens[id]]} for role, id in ids.items()
            },
        }

    def _sentencepiece_model(self) -> bytes:
        from sentencepiece import sentencepiece_model_pb2

        schema: Any = sentencepiece_model_pb2  # its classes are made as it is imported
        scores = self._metadata.items("tokenizer.ggml.scores", float, len(self._metadata.find("tokenizer.ggml.tokens")))
        if len({score for score, kind in zip(scores, self._kinds, strict=False) if kind == Kind.NORMAL}) == 1:
            scores = [-id for id in range(len(scores))]  # converted from tokenizer.json, where early ids merge first
        model, seen, unknown = schema.ModelProto(), set(), self._unknown_id()
        for id, (token, kind, score) in enumerate(zip(self._tokens, self._kinds, scores, strict=False)):
            piece = token.replace(" ", SPACE)
            if not piece or piece in seen or "\0" in piece:  # sentencepiece would refuse the whole vocabulary
                piece, kind = f"[unusable {id}]", Kind.UNUSED
            seen.add(piece)
            kind = Kind.UNKNOWN if id == unknown else Kind.CONTROL if kind == Kind.UNKNOWN else kind
            model.pieces.add(piece=piece, score=score, type=int(kind))
        model.trainer_spec.model_type = schema.TrainerSpec.BPE
        model.trainer_spec.byte_fallback = Kind.BYTE in self._kinds
        model.normalizer_spec.add_dummy_prefix = self._metadata.get("tokenizer.ggml.add_space_prefix", True)
        model.normalizer_spec.remove_extra_whitespaces = self._metadata.get(
            "tokenizer.ggml.remove_extra_whitespaces", False
        )
        return model.SerializeToString()

    def _sentencepiece_config(self) -> dict[str, Any]:
        # No file records that Phi-3's tags swallow the white space after them, and that a space then begins the text.
        is_phi3 = self._metadata.architecture == "phi3"
        added = {
            str(id): {
                "content": token,
                "special": special,
                "rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            }
            for id, special in sorted(self._added.items())
            if (token := self._tokens[id]).strip()
        }
        return {
            "added_tokens_decoder": added,
            "legacy": is_phi3,
            "add_bos_token": self._metadata.get("tokenizer.ggml.add_bos_token", True),
            "add_eos_token": self._metadata.get("tokenizer.ggml.add_eos_token", False),
        }

    def _unknown_id(self) -> int:
        """The converter calls it a control token when tokenizer_config.json lists it."""
        if Kind.UNKNOWN in self._kinds:
            return self._kinds.index(Kind.UNKNOWN)
        return self._tokens.index("<unk>") if "<unk>" in self._tokens else self._ids.get("unk_token", 0)

    def _templates(self) -> dict[str, str]:
        names = self._metadata.get("tokenizer.chat_templates", list[str]())
        keys = {name: f"tokenizer.chat_template.{name}" for name in names}
        keys["default"] = "tokenizer.chat_template"
        return {name: source for name, key in sorted(keys.items()) if (source := self._metadata.get(key, ""))}

    def _generation(self) -> dict[str, Any]:
        by_spelling = {self._tokens[id]: id for id in self._added}
        spellings = list(END_SPELLINGS)
        if "<|return|>" in by_spelling:  # in gpt-oss, this ends only the reasoning
            spellings.remove("<|end|>")
        if "[gMASK]" in by_spelling:  # GLM ends its turn by beginning the next
            spellings += ["<|user|>", "<|observation|>"]
        ends = [*map(self._stated_id, ("eos", "eot", "eom")), *map(by_spelling.get, spellings)]
        settings = {name: self._metadata.find(f"general.sampling.{key}") for name, key in SAMPLING.items()}
        return {
            "eos_token_id": [id for id in dict.fromkeys(ends) if id is not None],
            **{name: value for name, value in settings.items() if value is not None},
        }

    def _stated_id(self, role: str) -> int | None:
        id = self._metadata.get(f"tokenizer.ggml.{role}_token_id", -1)
        return id if 0 <= id < len(self._tokens) else None

    def _is_tag(self, id: int) -> bool:
        """Some files give a role to an ordinary token, such as a comma, which must still merge."""
        return self._tokens[id].startswith("<") and self._tokens[id].endswith(">")


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, ensure_ascii=False).encode()
