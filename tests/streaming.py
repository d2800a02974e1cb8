"""Feeding chosen tokens to a detokenizer or a request, as if a model had sampled them."""

import tiny

from pallasite import SamplingParams
from pallasite.runtime.sampling.results import SampledToken
from pallasite.runtime.scheduling.plan import Chunk
from pallasite.runtime.scheduling.updates import accept_tokens
from pallasite.runtime.text.detokenizer import Detokenizer
from pallasite.runtime.text.tokenizer import Tokenizer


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
    request = llm._engine.make_request("x", SamplingParams(**{"max_tokens": len(answer), **settings}))
    [completion], pieces = request.completions, []
    for position, token in enumerate(answer, len(request.prompt_token_ids) - 1):
        if not completion.finish_reason:
            positions = range(position, position + 1)
            chunk = Chunk(completion.sequence, positions, positions, [], 0, 0)
            completion.apply(accept_tokens(chunk, [SampledToken(token)], 1.0))
            pieces.append(completion.next_piece().text)
    assert request.finished and "".join(pieces) == completion.output().text
    return pieces, completion.output()
