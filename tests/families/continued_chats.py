"""Templates and last messages to continue. Every template is tried with every message."""

import tiny

TURN = "{%% for m in messages %%}<s>{{ m.role }}\n%s</s>\n{%% endfor %%}"
TEMPLATES = {
    "keeping": tiny.TEMPLATE,
    "trimming": TURN % "{{ m.content | trim }}",
    "padding": TURN % "{{ m.content | trim }} ",
    "repeating": TURN % "{{ m.content }}" + "{{ messages[0].content }}",
    "dropping_thoughts": TURN % "{{ m.content.split('</think>')[-1] }}",
    "with_thoughts": TURN % "<think>{{ m.reasoning_content }}</think>{{ m.content }}",
    "parts": TURN
    % (
        "{% set body = m.content %}{% if body is string %}{{ body }}"
        "{% else %}{% for part in body %}{{ part.text | trim }}|{% endfor %}{% endif %}"
    ),
}
TEXTS = ["Is ", "Is", "<", "s", "", " ", "\n", " Yes,\n\n", "iron", "</s>", "assistant", "<think>a</think>b", "é 你"]
QUESTION = {"role": "user", "content": "Is iron heavy?"}


def answer(content, **more):
    return [QUESTION, {"role": "assistant", "content": content, **more}]


def cases(template_name):
    """By name: the conversation, and the value of continue_final_message."""
    found = {repr(text): (answer(text), True) for text in TEXTS} | {"user": ([QUESTION], True)}
    found["no_text"] = (answer(None, tool_calls=[{"function": {"name": "f", "arguments": {}}}]), True)
    found["thought"] = (answer("", reasoning_content="Iron is "), "reasoning_content")
    if template_name == "parts":
        found["parts"] = (answer([{"type": "text", "text": text} for text in ("Is ", "Is ")]), True)
    return found
