"""Random weights know no JSON, so every valid output here is the grammar's doing."""

import itertools
import json
import re
from types import SimpleNamespace
from typing import Literal

import jax.numpy as jnp
import jsonschema
import pydantic
import pytest
import tiny
from fixtures.sentencepiece_model import train

from pallasite import LLM, RequestError, SamplingParams, StructuredOutputsParams

SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = [
    {"type": "object", "properties": {"name": SHORT, "age": {"type": "integer", "minimum": 0, "maximum": 120}},
     "required": ["name", "age"], "additionalProperties": False},
    {"type": "array", "items": {"enum": ["iron", "nickel", 3, None]}, "minItems": 2, "maxItems": 5},
    {"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": "^[a-f]{3}-[0-9]+$", "maxLength": 9}]},
    {"type": "array", "prefixItems": [{"const": "é\"🌠"}, {"type": "number", "minimum": -1, "maximum": 1}],
     "items": False},
    {"$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}, "$ref": "#/$defs/tree"},
]  # fmt: skip


class Stone(pydantic.BaseModel, extra="forbid"):
    kind: Literal["pallasite", "chondrite"]
    found: bool | None


def texts(llm, n=10, **structure):
    params = SamplingParams(n=n, seed=0, max_tokens=200, structured_outputs=StructuredOutputsParams(**structure))
    return [output.text for output in llm.generate("a", params)[0].outputs if output.finish_reason == "stop"]


def test_a_model_may_escape_any_character(llm):
    wanted = json.dumps("Zoë 🌧")
    token_ids = [*wanted.encode(), tiny.EOS]

    def recite(logits, _, length):
        return logits.at[jnp.array(token_ids)[length - 1]].add(1000)

    params = SamplingParams(
        temperature=0, structured_outputs=StructuredOutputsParams(json=SHORT), logits_processor=recite
    )
    assert llm.generate({"prompt_token_ids": [tiny.BOS]}, params)[0].outputs[0].text == wanted


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_output_that_finishes_validates(llm, schema):
    finished = texts(llm, 50, json=schema)
    assert len(finished) >= 25 and len(set(finished)) > 3
    for text in finished:
        jsonschema.validate(json.loads(text), schema)
        assert not re.search(r"\s\s", re.sub(r'"(\\.|[^"])*"', "x", text))


def test_a_pydantic_class_is_a_schema(llm):
    assert {Stone.model_validate_json(text).kind for text in texts(llm, 40, json=Stone)} == {"pallasite", "chondrite"}


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[A-C]{2}\+[0-9]{3}"}, r"[A-C]{2}\+[0-9]{3}"),
        ({"choice": ['a"b', "a.*", "né\n"]}, r'a"b|a\.\*|né\n'),
        ({"choice": ["</s>", "a<s>\x7f"]}, "</s>|a<s>\x7f"),
        ({"json": {"const": "a<s>b"}}, '"a<s>b"'),
        ({"grammar": 'start: "x" DIGIT DIGIT?\nDIGIT: /[0-9]/'}, r"x\d\d?"),
        ({"grammar": 'root ::= "y" [0-9] ("+" [0-9])?'}, r"y\d(\+\d)?"),
    ],
)
def test_regex_choice_and_grammars(llm, structure, pattern):
    finished = texts(llm, **structure)
    assert len(finished) == 10 and all(re.fullmatch(pattern, text) for text in finished)


def test_constrained_and_free_requests_share_a_batch_unchanged(llm):
    free = SamplingParams(seed=1, max_tokens=30, prompt_logprobs=0)
    bound = SamplingParams(seed=1, structured_outputs=StructuredOutputsParams(json=SCHEMAS[0]), prompt_logprobs=0)
    prompts, params = [tiny.random_prompt(length) for length in (70, 100, 3)], [free, bound, free]
    alone = [llm.generate(*pair)[0].outputs for pair in zip(prompts, params, strict=True)]
    assert [result.outputs for result in llm.generate(prompts, params)] == alone


@pytest.mark.slow
def test_a_sentencepiece_vocabulary_serves_too(tmp_path):
    folder = tiny.write_llama(tmp_path, vocab_size=400, eos_token_id=2)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    (folder / "tokenizer.model").write_bytes(train())
    finished = texts(LLM(folder, max_num_batched_tokens=16), regex=" the (é|🌠) [a-z]{3}")
    assert len(finished) == 10 and all(re.fullmatch(" the (é|🌠) [a-z]{3}", text) for text in finished)


@pytest.mark.parametrize(
    "structure",
    [{}, {"json": {}, "regex": "a"}, {"json": "{not json"}, {"json": {"type": "colour"}}, {"json": {"a": object()}},
     {"json": {"$ref": "#/nowhere"}}, {"json": {"type": "integer", "minimum": 2, "maximum": 1}}, {"json": 3},
     {"json": "[" * 50_000}, {"json": {"enum": list(range(100_000))}}, {"regex": "(a"}, {"regex": "a[^\\s\\S]"},
     {"choice": []}, {"choice": "ab"}, {"grammar": "start: missing"}, {"grammar": "root ::= ("}, {"regex": "\ud800"}],
    ids=lambda structure: ascii(structure)[:30],
)  # fmt: skip
def test_a_bad_or_oversized_structure_fails_only_its_own_request(llm, structure):
    stream = llm.stream("a", SamplingParams(max_tokens=5, ignore_eos=True))
    next(stream)
    with pytest.raises(RequestError):
        texts(llm, **structure)
    assert sum(len(piece.token_ids) for piece in stream) == 4


def test_a_long_chain_of_references_does_not_overflow_the_stack(llm):
    chain = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(3000)}
    structure = StructuredOutputsParams(json={"$defs": chain | {"d3000": {"type": "null"}}, "$ref": "#/$defs/d0"})
    assert llm.generate("a", SamplingParams(max_tokens=1, structured_outputs=structure))[0].outputs[0].text == "["


def test_a_grammar_whose_masks_are_slow_fails_its_request(llm, monkeypatch):
    clock = itertools.count(step=0.1)
    monkeypatch.setattr(
        "pallasite.runtime.features.grammars.grammar.time", SimpleNamespace(thread_time=lambda: next(clock))
    )
    assert texts(llm, 1, regex="ab") == ["ab"]
    with pytest.raises(RequestError, match="too long to follow"):
        texts(llm, 1, regex="a{30}")
