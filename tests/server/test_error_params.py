"""An error names the setting at fault in a field, whatever its message says."""

import pickle

import pytest

from pallasite import LLM, OptionError, RequestError, SamplingParams

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {TEXT: {"prompt": "a"}, CHAT: {"messages": [{"role": "user", "content": "a"}]}}
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "rock"}}}


@pytest.mark.parametrize(
    ("url", "change", "param"),
    [
        (TEXT, {"top_p": 2}, "top_p"),
        (TEXT, {"stop": [""]}, "stop"),
        (TEXT, {"min_tokens": 9, "max_tokens": 2}, "min_tokens"),
        (TEXT, {"logit_bias": {"270": 1}}, "logit_bias"),
        (TEXT, {"stop_token_ids": [270]}, "stop_token_ids"),
        (TEXT, {"prompt": [270]}, "prompt"),
        (TEXT, {"prompt": [[1], [270]]}, "prompt"),
        (TEXT, {"prompt": ["a", "a" * 700]}, "prompt"),
        (TEXT, {"prompt": ["a", "a" * 700_000]}, "prompt"),
        (TEXT, {"max_tokens": 639}, "max_tokens"),
        (TEXT, {"structured_outputs": {"regex": "("}}, "structured_outputs"),
        (CHAT, {"response_format": BAD_SCHEMA}, "response_format"),
        (CHAT, {"max_completion_tokens": 639}, "max_completion_tokens"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 700}]}, "messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_of_the_body(server, url, change, param):
    response = server.http.post(url, json=VALID[url] | change)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_errors_in_python_carry_the_setting_also_between_processes(tiny_folder):
    with pytest.raises(RequestError) as setting:
        SamplingParams(top_p=2)
    with pytest.raises(OptionError) as option:
        LLM(tiny_folder, max_num_seqs=0)
    assert (pickle.loads(pickle.dumps(setting.value)).param, option.value.param) == ("top_p", "max_num_seqs")
