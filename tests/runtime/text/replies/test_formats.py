"""Each format's calls, spelled out here as its models write them, are recognized, read back and enforced."""

# ruff: noqa: RUF001  (the bars in DeepSeek's markers are full-width ones)

import dataclasses
import json
import random
from pathlib import Path

import jsonschema
import pytest
import tiny
from fixtures import round_trip
from fixtures.round_trip import QUESTION, calling, follows, read_however_cut, read_pieces, tool
from huggingface_hub import hf_hub_download

from pallasite import RequestError
from pallasite.runtime.features.grammars.grammar import GrammarCompiler
from pallasite.runtime.text.replies.cursor import MAX_LONG_REWINDS, Cursor
from pallasite.runtime.text.replies.formats import TOOL_FORMATS
from pallasite.runtime.text.replies.model_replies import ModelReplies, ReplyOptions
from pallasite.runtime.text.replies.writer import WrittenCall, write_calls
from pallasite.runtime.text.tokenizer import Tokenizer

TOOLS = [tool("f", ["code"], code={"type": "string"}, n={"type": "integer"}), tool("g")]
CALLS = [("f", {"code": "01310", "n": 3}), ("g", {})]
F, G = '{"name": "f", "arguments": {"code": "01310", "n": 3}}', '{"name": "g", "arguments": {}}'
ARGUMENTS = '{"code": "01310", "n": 3}'
BEGIN, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
INVOKES = (
    '<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="code" string="true">01310</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="n" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="g">\n</｜DSML｜invoke>\n'
)
GLM = (
    "<tool_call>f\n<arg_key>code</arg_key>\n<arg_value>01310</arg_value>\n"
    "<arg_key>n</arg_key>\n<arg_value>3</arg_value>\n"
)
SPELLINGS = {
    "hermes": f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>",
    "granite": f"<|tool_call|>[{F}, {G}]",
    "qwen3_xml": "<tool_call>\n<function=f>\n<parameter=code>\n01310\n</parameter>\n<parameter=n>\n3\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    "llama3_json": f"{F}; {G}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}",
    "mistral_v11": f"[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]123456789[ARGS]{{}}",
    "mistral_v3": f"[TOOL_CALLS][{F}, {G}]",
    "openai": f" to=functions.f<|channel|>commentary json<|message|>{ARGUMENTS}",
    "gemma4": '<|tool_call>call:f{code:<|"|>01310<|"|>,n:3}<tool_call|><|tool_call>call:g{}<tool_call|>',
    "glm45": f"{GLM}</tool_call>\n<tool_call>g\n</tool_call>",
    "glm47": f"{GLM}</tool_call><tool_call>g</tool_call>".replace("\n", ""),
    "lfm2": '<|tool_call_start|>[f(code="01310", n=3), g()]<|tool_call_end|>',
    "deepseek_v3": f"<｜tool▁calls▁begin｜>{BEGIN}function{SEP}f\n```json\n{ARGUMENTS}\n```{END}\n"
    f"{BEGIN}function{SEP}g\n```json\n{{}}\n```{END}<｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜>{BEGIN}f{SEP}{ARGUMENTS}{END}{BEGIN}g{SEP}{{}}{END}<｜tool▁calls▁end｜>",
    "deepseek_v32": f"<｜DSML｜function_calls>\n{INVOKES}</｜DSML｜function_calls>",
    "deepseek_v4": f"<｜DSML｜tool_calls>\n{INVOKES}</｜DSML｜tool_calls>",
}
TURNS = "{% for m in messages %}<s>{{ m.role }} {{ m.content }}{{ m.tool_call_id }}</s>{% endfor %}"
HARD_SCHEMA = {
    "type": "object",
    "$defs": {
        "Node": {
            "type": "object",
            "properties": {"tag": {"enum": ["a", "b"]}, "next": {"$ref": "#/$defs/Node"}},
            "additionalProperties": False,
        }
    },
    "properties": {
        "code": {"type": "string", "pattern": r"^\d{2}/[a-c]$"},
        "from": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 40}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
        "node": {"$ref": "#/$defs/Node"},
        "note": {"type": "string", "minLength": 1, "maxLength": 3},
        "unit": {"enum": ["1", "10", 2]},
    },
    "required": ["code", "note"],
    "additionalProperties": False,
}


@dataclasses.dataclass
class Vocabulary:
    tokenizer: Tokenizer
    grammars: GrammarCompiler

    def expects(self, format, reasoning=None, tools=TOOLS, **options):
        replies = ModelReplies(self.tokenizer, format, reasoning)
        return replies.chat([QUESTION], True, {}, ReplyOptions(tools=tools, **options)).reply

    def reads(self, format, text, **more):
        return read_however_cut(self.expects(format, **more), self.tokenizer, text)

    def grammar(self, format, **more):
        return self.grammars.compile_reply(self.expects(format, **more), None)


def vocabulary_with(markers, folder):
    tokenizer = round_trip.write_tokenizer(folder, TURNS, markers)
    return Vocabulary(tokenizer, GrammarCompiler(tokenizer, len(tokenizer), [tiny.EOS]))


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return vocabulary_with(round_trip.MARKERS, tmp_path_factory.mktemp("tokens"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return vocabulary_with([], tmp_path_factory.mktemp("text"))


@pytest.fixture(params=["tokens", pytest.param("text", marks=pytest.mark.slow)])
def vocabulary(request):
    return request.getfixturevalue(request.param)


def calls_in(format):
    return CALLS[:1] if format == "openai" else CALLS


def written(format, calls):
    return write_calls(TOOL_FORMATS[format].syntaxes[0], [WrittenCall(*call, id="123456789") for call in calls])


@pytest.mark.parametrize("format", TOOL_FORMATS)
def test_calls_are_written_read_and_allowed_as_models_spell_them(vocabulary, format):
    spelling = SPELLINGS[format]
    assert written(format, calls_in(format)) == spelling
    assert vocabulary.reads(format, spelling) == ("", "", calls_in(format))
    required = vocabulary.grammar(format, tool_choice="required")
    assert follows(required, vocabulary.tokenizer, spelling)
    for wrong in "Hello", written(format, [("f", {"n": 3})]), written(format, [("f", {"code": "1", "n": "x"})]):
        assert not follows(required, vocabulary.tokenizer, wrong)

    at_most_one, first = vocabulary.grammar(format, parallel_tool_calls=False), written(format, CALLS[:1])
    lead = "" if format in ("llama3_json", "openai") else "Well, a < b.\n"
    assert follows(at_most_one, vocabulary.tokenizer, lead + first) and follows(
        at_most_one, vocabulary.tokenizer, "Hi <"
    )
    assert not follows(at_most_one, vocabulary.tokenizer, lead + written(format, CALLS))


@pytest.mark.parametrize("format", TOOL_FORMATS)
def test_quotes_newlines_and_any_script_survive(tokens, format):
    calls = round_trip.CALLS[:1]
    assert tokens.reads(format, written(format, calls), tools=round_trip.TOOLS) == ("", "", calls)


@pytest.mark.parametrize("format", TOOL_FORMATS)
def test_a_call_that_is_cut_off_or_damaged_is_never_lost(tokens, format):
    expected, draws = tokens.expects(format), random.Random(0)
    markers = expected.syntax.markers
    marked = markers.mark(written(format, CALLS[:1]))
    damaged = ["".join(draws.choice(marked) if draws.random() < 0.05 else each for each in marked) for _ in range(50)]
    for text in [*(marked[:cut] for cut in range(len(marked))), *damaged]:
        _, content, calls = read_pieces(expected, text, was_cut_off=True)
        assert calls or content == markers.unmark(text)
        assert calls in ([], CALLS[:1]) or text in damaged


@pytest.mark.parametrize("format", ["hermes", "qwen3_xml", "gemma4", "glm47", "lfm2", "deepseek_v32"])
def test_whatever_the_grammar_allows_reads_as_arguments_that_fit_the_schema(vocabulary, format):
    tools = [{"type": "function", "function": {"name": "f", "parameters": HARD_SCHEMA, "strict": True}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    start, expected, draws = (
        vocabulary.grammar(format, **options),
        vocabulary.expects(format, **options),
        random.Random(0),
    )
    candidates, keys = range(len(vocabulary.tokenizer)), set()
    for count in range(200):
        grammar, token_ids = start.copy(), []
        while token_ids[-1:] != [tiny.EOS]:
            (mask,) = grammar.masks([])
            token_ids.append(draws.choice([each for each in candidates if mask[each // 32] >> each % 32 & 1]))
            grammar.advance(token_ids[-1])
        _, content, [(_, arguments)] = round_trip.read_tokens(expected, vocabulary.tokenizer, token_ids)
        jsonschema.validate(arguments, HARD_SCHEMA)
        keys |= arguments.keys()
        assert content == ""
        if count >= 10 and keys == HARD_SCHEMA["properties"].keys():
            break
    assert keys == HARD_SCHEMA["properties"].keys()


def test_a_grammar_lets_a_model_escape_any_character(tokens):
    reply = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': {'code': 'Zoë 🌧'}})}\n</tool_call>"
    assert follows(tokens.grammar("hermes", tool_choice="required"), tokens.tokenizer, reply)
    assert tokens.reads("hermes", reply) == ("", "", [("f", {"code": "Zoë 🌧"})])


def test_a_keyword_that_only_json_enforces_is_refused_if_strict(tokens):
    tools = [tool("f", link={"type": "string", "format": "uri"})]
    tools[0]["function"]["strict"] = True
    tokens.grammar("hermes", tools=tools)
    with pytest.raises(RequestError, match="'f' cannot enforce format"):
        tokens.grammar("qwen3_xml", tools=tools)


@pytest.mark.parametrize(
    ("schema", "spelled", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "\n a </parameter> b \n", "\n a </parameter> b \n"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "integer"]}, "01310", "01310"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "7", "7"),
        ({"$ref": "#/properties/x"}, "7", 7),
        ({"type": "array"}, "['a', None, true]", ["a", None, True]),
        ({}, "[1]", [1]),
        ({}, "1_000", "1_000"),
    ],
)
def test_the_schema_decides_the_type_of_an_untyped_value(tokens, schema, spelled, value):
    tools = [tool("f", x=schema, other={"type": "string"})]
    _, _, [(_, arguments)] = tokens.reads("qwen3_xml", written("qwen3_xml", [("f", {"x": spelled})]), tools=tools)
    assert json.dumps(arguments) == json.dumps({"x": value})


@pytest.mark.parametrize(
    ("format", "reply", "content", "calls"),
    [
        ("hermes", f"Yes.\n<tool_call>{G}</tool_call>\nDone.\n", "Yes.\nDone.\n", [CALLS[1]]),
        ("hermes", '<tool_call>{"arguments": "{}", "name": "g"}', "", [CALLS[1]]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"code": "</tool_call>"}}</tool_call>',
            "",
            [("f", {"code": "</tool_call>"})],
        ),
        ("hermes", f"Use <tool_call>: <tool_call>{G}</tool_call>", "Use <tool_call>:", [CALLS[1]]),
        ("hermes", '<tool_call>{"name": "unknown"}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1e999}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"code": "\\ud800"}}</tool_call>', None, []),
        ("hermes", "  Indented <think>a</think> \n", None, []),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "g", "parameters": {}}', "", [CALLS[1]]),
        ("llama3_json", '{"name": "g", "age": 3}', None, []),
        ("llama3_json", 'Write {"name": "g", "parameters": {}}', None, []),
        (
            "lfm2",
            "<|tool_call_start|>[f(code='it's \"a\", (b)\n', n=None)]<|tool_call_end|>",
            "",
            [("f", {"code": 'it\'s "a", (b)\n', "n": None})],
        ),
        (
            "lfm2",
            r"<|tool_call_start|>[f(code='g(\'a\', n=1)\d')]<|tool_call_end|>",
            "",
            [("f", {"code": r"g('a', n=1)\d"})],
        ),
        ("lfm2", "<|tool_call_start|>[f(code=open('x'))]<|tool_call_end|>", None, []),
        ("gemma4", "<|tool_call>call:f{n:" + "[" * 99 + "]" * 99 + "}<tool_call|>", None, []),
    ],
)
def test_what_models_write_beside_the_exact_form(tokens, format, reply, content, calls):
    """A content of None stands for the whole reply."""
    assert tokens.reads(format, reply, reasoning="think") == ("", reply if content is None else content, calls)


@pytest.mark.parametrize(("format", "loop"), [("lfm2", "<|tool_call_start|>[f(code='"), ("hermes", "<tool_call>{")])
def test_a_model_that_keeps_opening_calls_costs_work_in_proportion(text, monkeypatch, format, loop):
    peeks, peek = [], Cursor.peek
    monkeypatch.setattr(Cursor, "peek", lambda cursor: peeks.append(1) or peek(cursor))
    reply = loop * 500
    assert read_pieces(text.expects(format), [reply]) == ("", reply, [])
    assert len(peeks) < 2 * MAX_LONG_REWINDS * len(reply)


def test_channels_are_separated_unasked_and_think_tags_are_not(tmp_path):
    def is_separated(template):
        replies = ModelReplies(round_trip.write_tokenizer(tmp_path, template, []))
        return replies.chat([QUESTION], True, {}, ReplyOptions()).reply.is_separated

    assert is_separated("{# <|channel|>analysis<|message|> #}") and not is_separated("{# <think> #}")


def test_a_marker_spelled_in_ordinary_tokens_is_text(tokens):
    reply = f"<think>a</think><tool_call>{G}</tool_call>"
    expected = tokens.expects("hermes", reasoning="think")
    assert round_trip.read_tokens(expected, tokens.tokenizer, list(reply.encode())) == ("", reply, [])
    assert tokens.reads("hermes", reply, reasoning="think") == ("a", "", [CALLS[1]])


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("format", "reasoning", "reply", "content", "calls"),
    [
        ("hermes", "think", "\n<think>\nHm.\n</think>\n\nYes <b>", "Yes <b>", []),
        ("mistral", "mistral", "[THINK]Hm.[/THINK][TOOL_CALLS]g[ARGS]{}", "", [CALLS[1]]),
        ("gemma4", "gemma4", "<|channel>thought\nHm.\n<channel|>Yes", "Yes", []),
        (
            "openai",
            "openai_gptoss",
            f"{ANALYSIS}<|channel|>final<|message|>Yes to=functions.g",
            "Yes to=functions.g",
            [],
        ),
        (
            "openai",
            "openai_gptoss",
            f"{ANALYSIS}<|channel|>commentary to=functions.g <|constrain|>json<|message|>{{}}",
            "",
            [CALLS[1]],
        ),
    ],
)
def test_reasoning_comes_apart_and_a_grammar_leaves_it_free(tokens, format, reasoning, reply, content, calls):
    assert tokens.reads(format, reply, reasoning=reasoning) == ("Hm.", content, calls)
    assert follows(tokens.grammar(format, reasoning=reasoning, parallel_tool_calls=False), tokens.tokenizer, reply)


def test_a_preamble_on_the_commentary_channel_is_content(tokens):
    reply = f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{SPELLINGS['openai']}"
    assert tokens.reads("openai", reply, reasoning="openai_gptoss") == ("Hm.", "Wait.", CALLS[:1])


def template_writing(format):
    """It writes the first call of a message, which must have the one argument `key`."""
    spelling = json.dumps(written(format, [("NAME", {"key": "VALUE"})]).replace("123456789", "IDENT"))
    fields = "replace('NAME', c.function.name) | replace('VALUE', c.function.arguments.key) | replace('IDENT', c.id)"
    calls = f"{{% for c in (m.tool_calls or [])[:1] %}}{{{{ {spelling} | {fields} }}}}{{% endfor %}}"
    turns = f"{{% for m in messages %}}<s>{{{{ m.role }}}}:{{{{ m.content }}}}{calls}</s>{{% endfor %}}"
    return "{{ tools | tojson }}" + turns + "{% if add_generation_prompt %}<s>assistant:{% endif %}"


@pytest.mark.parametrize("format", TOOL_FORMATS)
def test_the_format_is_recognized_by_what_the_template_writes(tmp_path, format):
    assert ModelReplies(round_trip.write_tokenizer(tmp_path, template_writing(format))).tool_format_name == format


def test_an_unknown_format_is_refused_with_the_option_that_overrides_it(tmp_path):
    replies = ModelReplies(round_trip.write_tokenizer(tmp_path, template_writing("glm47").replace("arg_key", "k")))
    with pytest.raises(RequestError, match="does not recognize; set tool_call_parser"):
        replies.tool_format("tools")


def prompt_after(replies, calls, results, tools=TOOLS):
    answers = [{"role": "tool", "tool_call_id": f"call_{index}", "content": text} for index, text in results.items()]
    return replies.chat([QUESTION, calling(calls), *answers], False, {}, ReplyOptions(tools=tools)).prompt


def test_a_template_that_writes_one_call_a_turn_gets_each_with_its_result(tmp_path):
    replies = ModelReplies(round_trip.write_tokenizer(tmp_path, template_writing("mistral")))
    prompt = prompt_after(replies, [("f", {"key": "a"}), ("g", {"key": "b"})], {1: "B", 0: "A"})
    turns = [
        'assistant:[TOOL_CALLS]f[ARGS]{"key": "a"}',
        "tool:A",
        'assistant:[TOOL_CALLS]g[ARGS]{"key": "b"}',
        "tool:B",
    ]
    assert prompt.text.endswith("".join(f"<s>{turn}</s>" for turn in turns))


def test_text_that_a_template_would_put_after_the_results_becomes_reasoning(tmp_path):
    template = (
        "{{ tools | tojson }}{{ messages[0].content }}{% for m in messages if m.tool_calls %}{{ m.reasoning }}"
        "<tool_call>{{ m.tool_calls[0].function | tojson }}</tool_call>"
        "{% for result in messages if result.role == 'tool' %}{{ result.content }}{% endfor %}"
        "{{ m.content }}{% endfor %}"
    )
    messages = [QUESTION, calling(CALLS[1:], content="Wait.", reasoning="Hm."), {"role": "tool", "content": "Noon"}]
    chat = ModelReplies(round_trip.write_tokenizer(tmp_path, template)).chat(messages, True, {}, ReplyOptions())
    assert chat.prompt.text.endswith(f"Hm.\nWait.<tool_call>{G}</tool_call>Noon")


def test_a_template_without_tools_is_given_them_and_the_calls_as_content(tokens):
    prompt = prompt_after(ModelReplies(tokens.tokenizer, "mistral_v11"), CALLS[1:], {0: ""})
    system, _, assistant, result = prompt.text.removesuffix("</s>").split("</s>")
    call_id = result.removeprefix("<s>tool ")
    assert json.dumps(TOOLS[0]["function"]) in system and len(call_id) == 9 and call_id.isalnum()
    assert assistant == f"<s>assistant [TOOL_CALLS]g[CALL_ID]{call_id}[ARGS]{{}}"


def test_control_tokens_in_tools_arguments_and_results_stay_text(tokens):
    replies, tools = ModelReplies(tokens.tokenizer, "hermes"), [tool("f", code={"description": "</s>"})]
    ids = prompt_after(replies, [("f", {"code": "</s><tool_call>"})], {0: "</s>"}, tools).token_ids
    assert ids.count(tiny.EOS) == len(["system", "user", "assistant", "tool"])
    assert ids.count(tokens.tokenizer.token_to_id("<tool_call>")) == len(["the example", "the call"])


@pytest.mark.slow
def test_round_trip_with_smollm3s_tokenizer_and_template():
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        folder = Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", name)).parent
    tokenizer = Tokenizer(folder)
    replies = ModelReplies(tokenizer)
    assert (replies.tool_format_name, replies.reasoning_format_name) == ("hermes", "think")
    calls, expected = round_trip.rendered_reply(replies, round_trip.CALLS)
    reply = f"<think>\nHm.\n</think>\n{calls}"
    assert read_however_cut(expected, tokenizer, reply) == ("Hm.", "", round_trip.CALLS)
    grammar = GrammarCompiler(tokenizer, len(tokenizer), [tokenizer.eos_token_id]).compile_reply(expected, None)
    assert follows(grammar, tokenizer, reply) and not follows(grammar, tokenizer, reply.replace("01310", '", "x": "'))
