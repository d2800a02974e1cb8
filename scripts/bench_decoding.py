"""Measure what speculation gains and what structured output costs, each in turns with plain decoding."""

import argparse
import json
import statistics
from dataclasses import replace
from pathlib import Path

from pallasite import LLM, RequestOutput, SamplingParams, StructuredOutputsParams

SMOLLM = "HuggingFaceTB/SmolLM2-{}-Instruct"
NGRAM, DRAFT = {"method": "ngram"}, {"model": SMOLLM.format("135M"), "quantization": "int4"}
PASSAGE = (
    "The meteorite was found by a farmer in the spring, half buried at the edge of a wheat field. It weighed eleven "
    "kilograms, and when it was cut open it showed green crystals set in bright metal. The museum bought one half "
    "for its collection, and the other was sliced thin and sent to laboratories in four countries, where its age was "
    "measured and its minerals were named. The farmer kept a piece the size of a coin, and wore it on a chain."
)
COPY = f"Here is a text:\n\n{PASSAGE}\n\nRepeat the text exactly, word for word."
STORY = "Write a strange poem."
QUESTIONS = [
    "Write a letter that asks a museum to look at a heavy stone.",
    "You are a lighthouse keeper. Describe your night.",
    "A train covers 180 km in two and a half hours. How fast does it go? Show your steps.",
    "Write a Python function that merges two sorted lists.",
    "Why does iron rust, while gold does not?",
    "What were the effects of the printing press on Europe?",
]
MINERAL = {"properties": {"name": {"type": "string"}, "colour": {"type": "string"}, "hardness": {"type": "integer"}}}
MINERALS = {"type": "array", "minItems": 50, "items": {"type": "object", "required": ["name", "colour"], **MINERAL}}

Side = tuple[LLM, SamplingParams]


def answer(side: Side, questions: list[str]) -> list[RequestOutput]:
    return side[0].chat([[{"role": "user", "content": question}] for question in questions], side[1], use_tqdm=False)


def compare(label: str, plain: Side, other: Side, batches: list[list[str]]) -> None:
    """Times run from the first token to the last."""
    seconds, tokens, drafted, accepted = [0.0, 0.0], [0, 0], 0, 0
    for llm, _ in (plain, other):
        llm.warm_up()
    for questions in batches:
        pair = [answer(side, questions) for side in (plain, other)]
        if plain[1] == other[1] and [r.outputs for r in pair[0]] != [r.outputs for r in pair[1]]:
            raise SystemExit(f"{label}: speculation changed the output")
        for side, results in enumerate(pair):
            seconds[side] += statistics.mean(r.metrics.latency - r.metrics.time_to_first_token for r in results)
            tokens[side] += sum(len(result.outputs[0].token_ids) - 1 for result in results)
        drafted += sum(result.metrics.num_draft_tokens for result in pair[1])
        accepted += sum(result.metrics.num_accepted_tokens for result in pair[1])
    before, after = (count / time for count, time in zip(tokens, seconds, strict=True))
    print(f"| {label} | {before:.1f} | {after:.1f} | {after / before:.2f} | {accepted} of {drafted} |", flush=True)


def bad_draft_rows(params: SamplingParams) -> None:
    """Two models with random weights never agree."""
    plain, fast = (LLM(SMOLLM.format("360M"), load_format="dummy", speculative_config=c) for c in (None, DRAFT))
    greedy = replace(params, temperature=0, max_tokens=96)
    compare("draft model, always wrong", (plain, greedy), (fast, greedy), [[f"{STORY} {n}"] for n in range(3)])
    compare("draft model, 32 sequences", (plain, params), (fast, params), [[STORY] * 32] * 2)


def first_turns(mt_bench: Path) -> list[str]:
    return [json.loads(line)["turns"][0] for line in mt_bench.read_text(encoding="utf-8-sig").splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, help="MT-Bench's question.jsonl, in place of the draft model's own")
    parser.add_argument("--every", type=int, default=10, help="take every so-manyth question of that file")
    args = parser.parse_args()
    greedy = SamplingParams(temperature=0, max_tokens=96)
    hot = SamplingParams(temperature=1.5, seed=0, max_tokens=24, ignore_eos=True)
    print("| Case | Plain | With it | Ratio | Drafts accepted |\n|---|---|---|---|---|")
    with LLM(SMOLLM.format("360M")) as plain, LLM(SMOLLM.format("360M"), speculative_config=NGRAM) as fast:
        compare("n-gram, copying its prompt", (plain, greedy), (fast, greedy), [[COPY]] * 2)
        compare("n-gram, nothing to copy", (plain, hot), (fast, hot), [[f"{STORY} {n}"] for n in range(8)])
        compare("n-gram, 32 sequences", (plain, hot), (fast, hot), [[STORY] * 32] * 3)
        free = replace(greedy, max_tokens=24)
        shaped = replace(free, structured_outputs=StructuredOutputsParams(json=MINERALS))
        compare("JSON schema", (plain, free), (plain, shaped), [["List fifty minerals as JSON."]] * 8)
    bad_draft_rows(hot)
    questions = first_turns(args.questions)[:: args.every] if args.questions else QUESTIONS
    short = replace(greedy, max_tokens=64)
    with LLM(SMOLLM.format("1.7B")) as plain, LLM(SMOLLM.format("1.7B"), speculative_config=DRAFT) as fast:
        compare("draft model", (plain, short), (fast, short), [[question] for question in questions])


if __name__ == "__main__":
    main()
