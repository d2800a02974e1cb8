"""Feeding chosen tokens to a detokenizer or a request, as if a model had sampled them."""

import tiny

from pallasite import SamplingParams
from pallasite.runtime.detokenizer import Detokenizer
from pallasite.runtime.request import Reader
from pallasite.runtime.sampler import Sampled
from pallasite.runtime.tokenizer import Tokenizer


def sentencepiece_style(folder):
    """Ids below 256 are fallback bytes; then come <s>, ▁big, ▁dog and ▁."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": 256, "▁big": 257, "▁dog": 258, "▁": 259}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    spec = {
        "version": "1.0",
        "added_tokens": [tiny.added_token(256, "<s>")],
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
    }
    tiny.write_json(folder / "tokenizer.json", spec)
    return Tokenizer(folder)


def pieces_of(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(lambda ids: tokenizer.decode(ids, skip_special_tokens=True), prompt)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def streamed(llm, answer, **settings):
    """The pieces and the final output of a request whose model says `answer`, a byte at a time."""
    request = llm._engine.request("x", SamplingParams(**{"max_tokens": len(answer), **settings}))
    sample, reader, pieces = request.samples[0], Reader(request), []
    for token in answer:
        if not sample.finish_reason:
            sample.accept(len(sample.token_ids) - 1, Sampled(token, 0, 0.0, []), 1.0)
            pieces += [piece.text for piece in reader.read()]
    assert reader.done and "".join(pieces) == sample.output().text
    return pieces, sample.output()
