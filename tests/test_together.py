"""Whatever is combined, each request of a crowded batch gets the bits that it gets alone.

A seed draws a family, a file, formats, adapters, speculation, sharding and a pool. The families take turns, so any
run of `len(FAMILIES)` seeds meets them all. To repeat one: `scripts/test tests/test_together.py -m "" -k "seed17-"`.
"""

import itertools
import json
import math
import random
from dataclasses import dataclass, replace

import pytest
import tiny
from fixtures import cases, gguf_cases, quantized_cases, random_adapters
from situations import preempted, write_draft_model

from pallasite import LLM, LoRARequest, OptionError, PoolingParams, SamplingParams, StructuredOutputsParams
from pallasite.runtime.driver import Driver
from pallasite.runtime.execution import memory
from pallasite.runtime.execution.programs import geometry_of
from pallasite.runtime.requests.embedding import embedding_output
from pallasite.runtime.text.replies.model_replies import ReplyOptions

FAMILIES = sorted(cases.FAMILIES)
NUM_SEEDS, SLOW_SEEDS = 2 * len(FAMILIES), {9}  # the rest are exhaustive
CONTEXT, CHUNK = 160, 16
ADAPTER_RANKS = 2, 8, 5  # one adapter more than there are slots
SCHEMA = {
    "type": "object",
    "properties": {"rock": {"enum": ["iron", "olivine"]}, "mass": {"type": "integer", "minimum": 0, "maximum": 999}},
    "required": ["rock", "mass"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weigh", "cut")]


@dataclass(frozen=True)
class Draw:
    seed: int
    family: str
    file: str  # "safetensors", "gguf", or the tool that quantized it
    weights: str
    cache: str
    drafter: str | None
    tensor_parallel_size: int
    pipeline_parallel_size: int
    has_tight_pool: bool
    caches_prefixes: bool
    has_adapters: bool

    @classmethod
    def of(cls, seed):
        choose, family = random.Random(seed).choice, FAMILIES[seed % len(FAMILIES)]
        file = choose(["safetensors"] * 3 + ["gguf"] * (family in gguf_cases.CHANGES))
        weights = choose(["auto", "float32", "int8", "int4", "fp8", "nvfp4", "mxfp4"])
        shards, stages = choose([(1, 1), (1, 1), (1, 1), (2, 1), (1, 2), (2, 2)])
        if family == "llama3":  # the one family that other tools have quantized for us, with a single layer
            file, weights, stages = choose(quantized_cases.NAMES), "auto", 1
        cache = choose(["auto", "auto", "int8", "fp8"])
        drafter = choose([None, "ngram", "ngram", "llama", "lfm2", "itself"])
        is_tight, caches_prefixes = choose([True, True, False]), choose([True, True, True, False])
        has_adapters = choose([True, True, False])
        return cls(seed, family, file, weights, cache, drafter, shards, stages, is_tight, caches_prefixes, has_adapters)

    def __str__(self):
        sharding = f"{self.tensor_parallel_size}x{self.pipeline_parallel_size}"
        pool = "tight" if self.has_tight_pool else "roomy"
        parts = [f"seed{self.seed}", self.family, self.file, self.weights, self.cache, self.drafter, sharding, pool]
        return "-".join(map(str, parts)) + "-adapters" * self.has_adapters

    @property
    def refusal(self):
        refused = cases.REFUSED.get(self.family, {})
        return refused.get("pipeline_parallel") if self.pipeline_parallel_size > 1 else None

    def open(self, folder):
        model = self._write_model(folder)
        return LLM(
            model,
            **{"dtype" if self.weights in ("auto", "float32") else "quantization": self.weights},
            kv_cache_dtype=self.cache,
            speculative_config=self._speculation(model, folder / "draft"),
            tensor_parallel_size=self.tensor_parallel_size,
            pipeline_parallel_size=self.pipeline_parallel_size,
            enable_prefix_caching=self.caches_prefixes,
            enable_lora=self.has_adapters,
            max_loras=len(ADAPTER_RANKS) - 1,
            max_model_len=CONTEXT,
            max_num_batched_tokens=CHUNK,
            max_num_seqs=4,
            tool_call_parser="hermes",
            runner="pooling",
        )

    def _write_model(self, folder):
        if self.file == "safetensors":
            return cases.write(folder / "model", self.family)
        if self.file == "gguf":
            return gguf_cases.write_converted(folder / "model.gguf", self.family)
        return quantized_cases.write(folder / "model", self.file)

    def _speculation(self, model, draft_folder):
        match self.drafter:
            case "ngram":
                return {"method": "ngram"}
            case "llama":
                return {"model": str(write_draft_model(draft_folder))}
            case "lfm2":
                return {"model": str(cases.write(draft_folder, "lfm2")), "quantization": "int8"}
            case "itself":
                return {"model": str(model)}
        return None


def draws():
    for seed in range(NUM_SEEDS):
        tier = pytest.mark.slow if seed in SLOW_SEEDS else pytest.mark.exhaustive
        yield pytest.param(Draw.of(seed), id=str(Draw.of(seed)), marks=tier)


def pool_for_one_sequence(model, draft, options, step_tokens, length):
    return memory.PoolSize(pages=geometry_of(model, step_tokens).peak_pages(length), state_slots=8)


def requests_of(engine, seed):
    """Prompts and their settings, by the kind of request. Several prompts begin alike."""
    draws = random.Random(seed)
    opening = tiny.random_prompt(70, seed)["prompt_token_ids"]

    def prompt(num_shared, num_own):
        return {"prompt_token_ids": opening[:num_shared] + draws.choices(range(128), k=draws.randint(1, num_own))}

    def sampled(max_tokens, **settings):
        return SamplingParams(max_tokens=max_tokens, seed=draws.randrange(1000), logprobs=2, **settings)

    two_letters = sampled(110, temperature=2, logit_bias=dict.fromkeys(b"ab", 60.0))  # half of any drafts are right
    message, tools = {"role": "user", "content": "Hi"}, ReplyOptions(tools=TOOLS, tool_choice="required")
    engine.tokenizer.chat_template = tiny.TEMPLATE_WITH_TOOLS
    chat = engine.prompts.chat([message], reply=tools)
    shuffled = {
        "filtered": (prompt(70, 9), sampled(40, top_p=0.9, top_k=50, frequency_penalty=0.3, ignore_eos=True)),
        "samples": (prompt(40, 9), sampled(20, n=2, bad_words=["a", "bc"])),
        "scored": (prompt(70, 30), sampled(1, prompt_logprobs=2)),
        "schema": (prompt(70, 9), sampled(40, structured_outputs=StructuredOutputsParams(json=SCHEMA))),
        "tools": (chat, sampled(100)),
        "embedding": (prompt(70, 30), PoolingParams()),
    }
    # These two come first and outgrow a tight pool together.
    growing = {
        "repeating": ({"prompt_token_ids": [*b"abbabaab"]}, two_letters),
        "long": (prompt(0, 9), sampled(110, ignore_eos=True)),
    }
    return growing | dict(draws.sample(list(shuffled.items()), len(shuffled)))


def adapters_of(engine, kinds, folder, seed):
    """By the kind of request. Each adapter has a request, and so has the base."""
    folders = [random_adapters.write(folder / f"rank{rank}", engine.blueprint, rank, rank) for rank in ADAPTER_RANKS]
    choices = [None, *(engine.adapters.fit(LoRARequest(each.name, 1, each)) for each in folders)]
    random.Random(seed).shuffle(choices)
    return dict(zip(kinds, itertools.cycle(choices)))


def run(engine, requests, adapters):
    """In one batch, on an empty prefix cache."""
    engine._loop.scheduler.reset_cache()
    made, results = {}, {}
    for kind, (prompt, params) in requests.items():
        make = engine.make_embedding_request if kind == "embedding" else engine.make_request
        made[kind] = make(prompt, params, adapter=adapters.get(kind))
    with Driver(engine) as driver:
        driver.add(made.values())
        for _ in driver.steps():
            pass
    for kind, request in made.items():
        results[kind] = embedding_output(request) if kind == "embedding" else request.output()
    return results


def answer_of(result):
    return result.outputs, getattr(result, "prompt_logprobs", None)


@pytest.mark.parametrize("draw", list(draws()))
def test_each_request_equals_its_answer_alone_or_the_pair_is_refused_by_name(draw, tmp_path, monkeypatch):
    if draw.refusal:
        with pytest.raises(OptionError, match=draw.refusal):
            draw.open(tmp_path)
        draw = replace(draw, pipeline_parallel_size=1)
    monkeypatch.setattr("pallasite.runtime.startup.DRAFT_OVERHEAD", 0.001)  # or drafts would not pay, and never run
    monkeypatch.setattr("pallasite.runtime.startup.CPU_BALANCE_ROWS", 50)
    if draw.has_tight_pool:
        monkeypatch.setattr(memory, "pool_size", pool_for_one_sequence)
    with draw.open(tmp_path) as llm:
        engine = llm._engine
        requests = requests_of(engine, draw.seed)
        adapters = adapters_of(engine, requests, tmp_path, draw.seed) if draw.has_adapters else {}
        together = run(engine, requests, adapters)
        assert engine.stats.kv_cache_usage == 0
        monkeypatch.setattr("pallasite.runtime.features.speculation.speculator.LEAST_SPEEDUP", math.inf)
        alone = {kind: run(engine, {kind: request}, adapters)[kind] for kind, request in requests.items()}
        if adapted := next((kind for kind in adapters if adapters[kind]), None):
            assert answer_of(run(engine, {adapted: requests[adapted]}, {})[adapted]) != answer_of(alone[adapted])

    assert [kind for kind in requests if answer_of(together[kind]) != answer_of(alone[kind])] == []
    assert json.loads(together["schema"].outputs[0].text).keys() == {"rock", "mass"}
    assert together["tools"].outputs[0].tool_calls
    generated = [result for kind, result in together.items() if kind != "embedding"]
    assert not alone["repeating"].metrics.num_draft_tokens
    assert any(result.metrics.num_accepted_tokens for result in generated) == bool(draw.drafter)
    if draw.has_tight_pool:
        preempted(generated)
