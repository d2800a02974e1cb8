"""Measure what reading reasoning and tool calls adds to a decoding step, at sixteen streams.

The cost is far below the noise between two timings of a step, so the two are measured apart. The step is the model's.
The reading is that of a reply with reasoning, content and long calls, in the model's own tokens, in each format: the
time that a streamed completion takes over it with a reader, less the time without.
"""

import argparse
import statistics
import time

from pallasite import LLM, SamplingParams
from pallasite.runtime.requests.completion import Completion
from pallasite.runtime.sampling.results import SampledToken
from pallasite.runtime.scheduling.sequence import Sequence
from pallasite.runtime.scheduling.updates import SequenceUpdate
from pallasite.runtime.text.replies.formats import TOOL_FORMATS
from pallasite.runtime.text.replies.model_replies import ModelReplies, ReplyOptions
from pallasite.runtime.text.replies.syntax import ExpectedReply
from pallasite.runtime.text.replies.writer import WrittenCall, write_calls
from pallasite.runtime.text.tokenizer import Tokenizer

STREAMS, STEPS, ROUNDS = 16, 64, 9
QUESTION = [{"role": "user", "content": "Write the file."}]
PROSE = "The file needs a header first, and then one function for each of the cases that the user has listed. " * 6
SOURCE = 'def greet(name):\n    return {"text": f"Hello, {name}!", "short": len(name) < 5}\n\n' * 8
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "source": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "write_file", "parameters": PARAMETERS}}]
CALL = WrittenCall("write_file", {"path": "greet.py", "source": SOURCE}, "123456789")


def step_seconds(llm: LLM) -> float:
    params = SamplingParams(max_tokens=STEPS, ignore_eos=True, seed=0)
    rounds = [llm.chat([QUESTION] * STREAMS, params, use_tqdm=False) for _ in range(4)]
    times = [statistics.median(result.metrics.time_per_output_token or 0 for result in each) for each in rounds]
    return min(times[1:])  # the first round compiles


def token_seconds(tokenizer: Tokenizer, token_ids: list[int], expected: ExpectedReply | None) -> float:
    prompt = tokenizer.encode("\n")
    sequence = Sequence(
        token_ids=prompt,
        num_prompt_tokens=len(prompt),
        max_length=len(prompt) + len(token_ids),
        next_logits_position=0,
        params=SamplingParams(),
    )
    tokens = [SampledToken(each) for each in token_ids]
    updates = [SequenceUpdate(sequence, 0.0, range(0), new_tokens=(token,)) for token in tokens]
    updates[-1] = updates[-1]._replace(finish_reason="stop")
    completion = Completion(sequence, tokenizer, expected)
    start = time.thread_time()
    for update in updates:
        completion.apply(update)
        completion.next_piece()
    seconds = time.thread_time() - start
    if expected and completion.finish_reason != "tool_calls":
        raise SystemExit(f"the call was not read: {completion.text!r}")
    return seconds / len(token_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the faster, the harder the test"
    )
    parser.add_argument("--quantization", default="int4")
    arguments = parser.parse_args()
    with LLM(arguments.model, quantization=arguments.quantization) as llm:
        step, tokenizer = step_seconds(llm), llm.get_tokenizer()
    print(f"A step of {STREAMS} streams takes {step * 1e3:.2f} ms.\n")
    print("| Format | Reading a token, µs | Added to a step |\n|---|---|---|")
    for name, format in TOOL_FORMATS.items():
        syntax = format.syntaxes[0]
        text = f"<think>{PROSE}</think>{'' if syntax.begins_message else PROSE}{write_calls(syntax, [CALL])}"
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        expected = ModelReplies(tokenizer, name, "think").chat(QUESTION, True, {}, ReplyOptions(tools=TOOLS)).reply
        plain, read = (
            min(token_seconds(tokenizer, token_ids, each) for _ in range(ROUNDS)) for each in (None, expected)
        )
        print(f"| {name} | {(read - plain) * 1e6:.1f} | {STREAMS * (read - plain) / step:.2%} |", flush=True)


if __name__ == "__main__":
    main()
