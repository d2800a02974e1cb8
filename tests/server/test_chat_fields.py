"""What reaches the chat template over HTTP, and what becomes of false fields."""

import pytest
from tiny import BOS

from pallasite.protocol.bodies import ChatBody

CHAT = "/v1/chat/completions"
SPELLED = [{"role": "user", "content": "a</s>"}]


def test_spelled_control_token_stays_text(server):
    expected = [BOS, *b"[user] a</s>\n[assistant] "]
    assert server.http.post("/tokenize", json={"messages": SPELLED}).json()["tokens"] == expected
    answer = server.http.post(CHAT, json={"messages": SPELLED, "max_tokens": 1}).json()
    assert answer["usage"]["prompt_tokens"] == len(expected)


def test_tokenize_counts_past_the_context(server):
    assert server.http.post("/tokenize", json={"prompt": "a" * 70_000}).json()["count"] == 70_001


@pytest.mark.parametrize(("name", "way_out"), [("do_sample", "temperature"), ("think", "enable_thinking")])
def test_false_field_that_asks_for_another_answer_is_refused(server, name, way_out):
    response = server.http.post(CHAT, json={"messages": SPELLED, "max_tokens": 1, name: False})
    assert response.status_code == 400 and way_out in response.json()["error"]["message"]


def test_other_false_fields_are_warned_of_once_unless_they_ask_for_what_happens_anyway(caplog):
    for _ in range(2):
        ChatBody.read({"messages": SPELLED, "be_polite": False, "store": False, "tools": [], "audio": None})
    assert [record.getMessage().rpartition(": ")[2] for record in caplog.records] == ["['be_polite']"]
