"""What the manuals of llama.cpp and Lark allow. Each grammar's language is small, so sampling finds all of it."""

import pytest

from pallasite import RequestError, SamplingParams, StructuredOutputsParams


def outputs(llm, grammar, n=48):
    structure = StructuredOutputsParams(grammar=grammar)
    params = SamplingParams(n=n, seed=0, temperature=50, max_tokens=24, structured_outputs=structure)
    return llm.generate("a", params)[0].outputs


GBNF = {
    "a line begins with a bar": ('root ::= "a"\n  | "b" # or\n\n  # then\n  | "c"', {"a", "b", "c"}),
    "a saved file": ('\ufeff# start: here\r\nroot ::= "a" |\r\n "b"\r\n', {"a", "b"}),
    "a string looks like Lark": ('root ::= "a\nstart: b"', {"a\nstart: b"}),
    "escapes": (r'root ::= "\x41\u00e9\U0001F320\[\]\"\\\t"', {'Aé🌠[]"\\\t'}),
    "escapes in a range": (r"root ::= [\u0061-\U00000062]", {"a", "b"}),
    "a regex's operators in a range": (r"root ::= [a&&/\]-]", {"a", "&", "/", "]", "-"}),
    "negation": (r"root ::= [^\x00-`c-\U0010FFFF]", {"a", "b"}),
    "names alike": ('root ::= a-b a_b A-b start\na-b ::= "1"\na_b ::= "2"\nA-b ::= "3"\nstart ::= "4"', {"1234"}),
    "counts": ('root ::= "a"{2} "b"{0} "c"{ 1 , 2 } "d"{0,0}', {"aac", "aacc"}),
    "stacked repetition": ('root ::= "x" "a"{2}?', {"x", "xaa"}),
    "empty alternatives": ('root ::= "x" s ("b" |)\ns ::= | "a"', {"x", "xa", "xb", "xab"}),
    "a rule gives a character back": ('root ::= w "a!"\nw ::= "a"{1,2}', {"aa!", "aaa!"}),
}
LARK = {
    "inlined start": ('?start: "a"', {"a"}),
    "kept tokens": ('// root ::= "x"\n!start: "a" -> one\n\n  // or\n  | "::=" -> two', {"a", "::="}),
    "priorities": ('start.2: b\n?b.-1: A\nA.3: "a"', {"a"}),
    "templates": ('start: two{two{A, ","}, "{"}\ntwo{x, sep}: x sep x\nA: "a"', {"a,a{a,a"}),
    "override": ('start: a\na: "a"\n%override a: "b"', {"b"}),
    "extend": ('start: a\na: "a"\n%extend a: "b"\n  | "c"', {"a", "b", "c"}),
    "extend an import": ('%import common (CR, LF)\n%extend LF: "x"\nstart: CR LF', {"\r\n", "\rx"}),
    "a continued line": ('start: "a" \\\n  "b"', {"ab"}),
    "escapes": ('start: "\\U0001F320\\x41\\d\t#//"', {"🌠A\\d\t#//"}),
    "Python's regexes": (r"start: /x\/a{,1}\Z/", {"x/", "x/a"}),
    "counts, ranges and flags": ('start: "a".."b" "c"~2 "d"i', {"accd", "accD", "bccd", "bccD"}),
    "llguidance's additions": ('start: a{2} %json {"const": "#/"} b\na: "a" # one\nb[lazy]: /b+/', {'aa"#/"b'}),
}


@pytest.mark.parametrize(("grammar", "language"), [*GBNF.values(), *LARK.values()], ids=[*GBNF, *LARK])
def test_a_grammar_gives_its_whole_language_and_nothing_else(llm, grammar, language):
    assert {output.text for output in outputs(llm, grammar)} == language


def test_a_gbnf_rule_may_be_recursive(llm):
    finished = {each.text for each in outputs(llm, 'root ::= "(" root ")"\n | "x"') if each.finish_reason == "stop"}
    assert {"x", "(x)"} <= finished <= {"(" * depth + "x" + ")" * depth for depth in range(12)}


def test_a_gbnf_dot_matches_a_line_break(llm):
    (line_break,) = llm.get_tokenizer().encode("\n", add_special_tokens=False)
    structure = StructuredOutputsParams(grammar="root ::= .")
    params = SamplingParams(temperature=0, logit_bias={line_break: 100}, structured_outputs=structure)
    assert llm.generate("a", params)[0].outputs[0].text == "\n"


def test_gbnf_names_tokens_by_text_by_id_and_by_exclusion(llm):
    tokenizer = llm.get_tokenizer()
    (start,) = tokenizer.encode("<s>", add_special_tokens=False)
    grammar = f"root ::= <s> <[70,72-73]> !<[0-79,82-{len(tokenizer) - 1}]>"
    expected = {(start, second, third) for second in (70, 72, 73) for third in (80, 81)}
    assert {tuple(output.token_ids[:3]) for output in outputs(llm, grammar)} == expected


@pytest.mark.parametrize(
    ("grammar", "named"),
    [
        ("start: A\n%declare A", "declare"),
        ("start: A\n%import .mine.A", r"%import \.mine"),
        ("start: /a(?=b)b/", "look-around"),
        ("start: t{a}\nt{x}: t{u{x}}\nu{x}: x\na: /a/", "templates"),
        ('start: a\n%extend a: "b"', "%extend"),
        ("root ::= <no such>", "<no such> is not one token"),
        ("root ::= lost", "'lost' is not defined"),
        ('root ::= "a"\nb ::= * "b"', "line 2"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(llm, grammar, named):
    with pytest.raises(RequestError, match=named):
        outputs(llm, grammar, n=1)
