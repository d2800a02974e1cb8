"""Check that the tool calls which a chat template renders are read back, however their text is cut.

    python scripts/check_round_trip.py MODEL_FOLDER | TEMPLATE.jinja ...

A template without its model is tried twice on a vocabulary of bytes: with its markers as special tokens, and as text.
Each line also says whether the grammar for `tool_choice="required"` allows the calls as the template spells them.
"""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from fixtures import round_trip

from pallasite import RequestError
from pallasite.runtime.features.grammars.grammar import GrammarCompiler
from pallasite.runtime.text.replies.model_replies import ModelReplies
from pallasite.runtime.text.tokenizer import Tokenizer


def check(tokenizer: Tokenizer, tool_call_parser: str) -> str:
    replies = ModelReplies(tokenizer, tool_call_parser)
    format = replies.tool_format("tools")
    takes_several = format.syntaxes[0].repeats and (
        replies.habits.writes_several_calls or not replies.habits.writes_calls
    )
    calls = round_trip.CALLS if takes_several else round_trip.CALLS[:1]
    text, expected = round_trip.rendered_reply(replies, calls)
    reasoning, content, read_calls = round_trip.read_however_cut(expected, tokenizer, text)
    assert (content, read_calls) == ("", calls), f"{text!r} reads as {content!r} and {read_calls}"
    assert reasoning == (round_trip.REASONING if round_trip.REASONING in text else ""), (
        f"the reasoning is {reasoning!r}"
    )

    required = dataclasses.replace(expected, tool_use=dataclasses.replace(expected.tool_use, required=True))
    grammar = GrammarCompiler(tokenizer, len(tokenizer), [tokenizer.eos_token_id or 0]).compile_reply(required, None)
    writer = "the template" if replies.habits.writes_calls else "Pallasite, as the template writes none"
    allows = "allows" if round_trip.follows(grammar, tokenizer, text) else "respells"
    formats = f"{replies.tool_format_name}, reasoning {replies.reasoning_format_name}"
    return f"{formats}; calls written by {writer}; the grammar {allows} them"


def tokenizers_of(path: Path, scratch: Path) -> dict[str, Tokenizer]:
    if path.is_dir():
        return {path.name: Tokenizer(path)}
    template = path.read_text("utf-8")
    # Like their models' vocabularies, it has the markers that the template spells, and LFM2's that it does not.
    is_lfm = "List of tools: " in template
    markers = [each for each in round_trip.MARKERS if each in template or (is_lfm and each.startswith("<|tool_call_"))]
    found = {f"{path.stem} (tokens)": round_trip.write_tokenizer(scratch, template, markers)}
    return found if is_lfm else found | {f"{path.stem} (text)": round_trip.write_tokenizer(scratch, template, [])}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--tool-call-parser", default="auto")
    arguments = parser.parse_args()
    num_failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        for path in arguments.paths:
            for name, tokenizer in tokenizers_of(path, Path(scratch)).items():
                try:
                    print(f"ok      {name}: {check(tokenizer, arguments.tool_call_parser)}")
                except (AssertionError, RequestError) as error:
                    num_failed += 1
                    print(f"FAILED  {name}: {error}")
    return 1 if num_failed else 0


if __name__ == "__main__":
    sys.exit(main())
