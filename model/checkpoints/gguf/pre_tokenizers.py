"""How byte-level vocabularies split a text before merging. A GGUF file holds only a name for its way."""

from typing import Any, NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before left
    composes: bool = False  # the text is first put in Unicode's form NFC
    ignores_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False  # where the file does not say

    @property
    def spec(self) -> dict[str, Any]:
        """As tokenizer.json has it."""
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]
        return {"type": "Sequence", "pretokenizers": [*splits, BYTE_LEVEL]}


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
_BY_NAMES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 trillion granite-docling": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), composes=True),
    "smollm starcoder refact codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": PreTokenizer(
        (_words(_THREE_DIGITS),), ignores_merges=True, adds_bos=True
    ),
    "dbrx chatglm-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "smaug-bpe glm4 glm5": PreTokenizer((_words(_THREE_DIGITS),), ignores_merges=True),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizer((_words(_DIGIT),), composes=True),
    "stablelm2": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), ignores_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-v3 joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
}
PRE_TOKENIZERS = {name: way for names, way in _BY_NAMES.items() for name in names.split()}
