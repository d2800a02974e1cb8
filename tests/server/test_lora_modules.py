"""`serve --lora-modules`: a call's `model` chooses its adapter."""

import json

import numpy as np
import pytest
from fastapi.testclient import TestClient
from fixtures import adapters, cases

from pallasite import PallasiteError
from pallasite.server import process


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora_modules")
    adapters.write_base(folder / "base", "all_linear")
    for name in ("all_linear", "patterns", "conv1d"):
        adapters.write_peft(folder / name, name)
    return folder


@pytest.mark.slow
def test_the_model_field_chooses_the_adapter(folder, command, monkeypatch):
    as_json = json.dumps({"name": "patterns", "path": str(folder / "patterns")})
    flags = ["--lora-modules", f"all_linear={folder / 'all_linear'}", "--lora-modules", as_json]
    flags += ["--served-model-name", "base", "--dtype", "float32", "--max-lora-rank", 1]  # the rank grows to fit
    flags += ["--max-num-seqs", 4, "--max-num-batched-tokens", 16, "--max-model-len", 192]
    checked = []
    monkeypatch.setattr(process, "run", lambda app, *_, **__: checked.append(check_answers(TestClient(app))))
    assert command("serve", folder / "base", "--port", 0, *flags).exit_code == 0 and checked


def check_answers(http):
    parents = {card["id"]: card.get("parent") for card in http.get("/v1/models").json()["data"]}
    assert parents == {"base": None, "all_linear": "base", "patterns": "base"}

    for name in (None, *parents):
        expected = adapters.expected(name) if parents.get(name) else cases.expected("llama3")
        body = {"model": name, "prompt": adapters.TOKENS, "max_tokens": 0, "echo": True, "logprobs": 0}
        answer = http.post("/v1/completions", json=body).json()
        logprobs = answer["choices"][0]["logprobs"]["token_logprobs"][1:]
        assert answer["model"] == (name or "base")
        np.testing.assert_allclose(logprobs, expected["logprobs"][: len(adapters.TOKENS) - 1], rtol=0, atol=2e-4)

    def texts(name):
        shared = {"model": name, "temperature": 0}
        chat = shared | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}
        [choice] = http.post("/v1/chat/completions", json=chat).json()["choices"]
        response = http.post("/v1/responses", json=shared | {"input": "Hi", "max_output_tokens": 16}).json()
        return choice["message"]["content"], response["output"][0]["content"][0]["text"]

    chat_text, response_text = texts("all_linear")
    assert chat_text == response_text not in texts("base")
    unknown = http.post("/v1/completions", json={"model": "other", "prompt": "a"})
    assert unknown.status_code == 404 and "patterns" in unknown.json()["error"]["message"]


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (["{}/patterns"], "NAME=FOLDER"),
        (["a={}/patterns", "a={}/all_linear"], "two adapters named 'a'"),
        (["base={}/patterns"], "names both the model and an adapter"),
        (["a={}/conv1d"], "another base"),
    ],
)
def test_a_wrong_module_is_refused_before_the_model_loads(folder, command, monkeypatch, modules, message):
    monkeypatch.setattr("pallasite.runtime.startup.load_models", lambda *_: pytest.fail("the model was loaded"))
    flags = [f"--lora-modules={module.format(folder)}" for module in modules]
    with pytest.raises(PallasiteError, match=message):
        command("serve", folder / "base", "--port", 0, "--served-model-name", "base", *flags)
