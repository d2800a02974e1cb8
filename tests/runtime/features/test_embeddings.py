"""Embeddings, against what sentence-transformers makes of the same checkpoints."""

import functools
import json

import huggingface_hub
import numpy as np
import pytest
import tiny
from fixtures.embedding_models import CASES, MAX_LENGTH, TEXTS, TOO_LONG, expected, write
from huggingface_hub.utils import filter_repo_objects

from pallasite import (
    LLM,
    BatchError,
    CheckpointError,
    OptionError,
    PoolingParams,
    RequestError,
    SamplingParams,
    run_batch,
)
from pallasite.llm import engine_of
from pallasite.model.checkpoints.embedding_config import EmbeddingConfig
from pallasite.model.checkpoints.hub import find_folder
from pallasite.runtime.driver import Driver
from pallasite.runtime.features.pooling import Pool
from pallasite.runtime.requests.embedding import embedding_of

OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 16, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return functools.cache(lambda case: LLM(write(tmp_path_factory.mktemp(case), **CASES[case]), **OPTIONS))


def vectors(llm, prompts, **params):
    return [result.outputs.embedding for result in llm.embed(prompts, PoolingParams(**params))]


@pytest.mark.parametrize(
    "case", ["last_token", *(pytest.param(name, marks=pytest.mark.slow) for name in ("every_mode", "chat"))]
)
def test_embeddings_match_sentence_transformers(embedder, case):
    llm = embedder(case)
    ours = {
        "plain": vectors(llm, TEXTS),
        "query": vectors(llm, TEXTS[0], prompt_name="query"),
        "truncated": vectors(llm, TOO_LONG, truncate_prompt_tokens=-1),
        "eight_dimensions": vectors(llm, TEXTS, dimensions=8, normalize=True),
    }
    for name, theirs in expected(case).items():
        np.testing.assert_allclose(ours[name], theirs, atol=2e-5, rtol=2e-5, err_msg=name)


@pytest.mark.parametrize(("case", "uses_cache"), [("last_token", True), ("chat", False)])
@pytest.mark.slow
def test_neither_the_batch_nor_the_prefix_cache_changes_a_bit(embedder, case, uses_cache):
    llm, prompt = embedder(case), tiny.random_prompt(90)
    [alone] = llm.embed(prompt)
    again = llm.embed([TEXTS[0], prompt, TEXTS[1]])[1]
    assert again.outputs.embedding == alone.outputs.embedding
    assert (again.num_cached_tokens > 0) == uses_cache


@pytest.mark.slow
def test_a_preempted_prompt_counts_each_position_once(embedder):
    llm = embedder("every_mode")
    engine = engine_of(llm)
    request = engine.make_embedding_request(TEXTS[1], PoolingParams())
    with Driver(engine) as driver:
        driver.add([request])
        for number, _ in enumerate(driver.steps()):
            if number == 2:
                engine._current_loop().scheduler.reset_cache()
    assert request.completions[0].sequence.num_preemptions == 1
    assert embedding_of(request).tolist() == vectors(llm, TEXTS[1])[0]
    assert request.completions[0].output().hidden_states is None


def test_a_pool_keeps_no_chunk_alive():
    pool = Pool(["cls", "max", "mean", "lasttoken"], range(500), dimensions=None, normalize=False)
    pool.add(range(500), np.ones((500, 8), np.float32))
    assert [(vector.shape, vector.base) for vector in pool._folded.values()] == [((8,), None)] * 4


@pytest.mark.slow
def test_a_chat_model_embeds_only_when_asked_to_and_then_beside_generation(llm, tiny_folder):
    with pytest.raises(RequestError, match="runner='pooling'"):
        llm.embed("iron")
    both = LLM(tiny_folder, task="embed", max_num_batched_tokens=64, max_num_seqs=64)
    engine, params = engine_of(both), SamplingParams(max_tokens=4, seed=1, hidden_states=[-1])
    generating = engine.make_request("iron", params)
    embedding = engine.make_embedding_request("iron", PoolingParams(normalize=False))
    with Driver(engine) as driver:
        driver.add([generating, embedding])
        list(driver.steps())
    [output] = generating.output().outputs
    assert output.token_ids == llm.generate("iron", SamplingParams(max_tokens=4, seed=1))[0].outputs[0].token_ids
    assert embedding_of(embedding).tolist() == output.hidden_states[-1][len("iron")].tolist()


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        (TOO_LONG, {}, f"at most {MAX_LENGTH} can be embedded"),
        ("a", {"dimensions": 33}, "embeddings have 32"),
        ("a", {"dimensions": 0}, "at least 1"),
        ("a", {"prompt_name": "other"}, "use one of query, document"),
        ("abc", {"truncate_prompt_tokens": 1}, "no room"),
        ({"prompt_token_ids": [1]}, {"prompt_name": "query"}, "leave out prompt_name"),
        ({"prompt_token_ids": [999]}, {}, "token id 999"),
        ({"prompt_token_ids": []}, {}, "no tokens"),
    ],
)
def test_bad_input_is_refused_with_the_way_out(embedder, prompt, params, message):
    with pytest.raises(RequestError, match=message):
        vectors(embedder("last_token"), prompt, **params)


@pytest.mark.parametrize("store", ["export", "save"])
@pytest.mark.slow
def test_a_stored_copy_embeds_alike_and_still_has_no_head(embedder, tmp_path, store, command, text_file):
    llm = embedder("every_mode")
    getattr(llm, store)(tmp_path / "copy")
    copy = LLM(tmp_path / "copy", **OPTIONS)
    assert vectors(copy, TEXTS) == vectors(llm, TEXTS)
    for model in llm, copy:
        with pytest.raises(RequestError, match="no head"):
            model.generate("iron")
        with pytest.raises(RequestError, match="no head"):
            model.score("iron")
    with pytest.raises(OptionError, match="no head"):
        command("eval", tmp_path / "copy", "--text", text_file)


@pytest.mark.slow
def test_an_unsupported_module_is_refused_by_name(tmp_path):
    folder = write(tmp_path, {}, modules=("Pooling", "Dense"))
    with pytest.raises(CheckpointError, match="Transformer, Pooling, Dense"):
        LLM(folder, runner="pooling")
    with pytest.raises(RequestError, match="Transformer, Pooling, Dense"):
        LLM(folder, **OPTIONS).embed("iron")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("1_Pooling/config.json", '{"pooling_mode": "latent"}', "pooling_mode in 1_Pooling/config.json"),
        ("1_Pooling/config.json", "{", "cannot be read as JSON"),
        ("sentence_bert_config.json", '{"max_seq_length": "long"}', "max_seq_length"),
        ("config_sentence_transformers.json", '{"model_type": "CrossEncoder"}', "CrossEncoder"),
        ("modules.json", '[{"type": "own_code.Transformer", "path": ""}]', "own_code.Transformer"),
    ],
)
def test_a_file_that_cannot_be_followed_is_named(embedder, name, content, message):
    files = engine_of(embedder("last_token")).blueprint.snapshot.small_files
    with pytest.raises(CheckpointError, match=message):
        EmbeddingConfig.read(files | {name: content.encode()})


@pytest.mark.slow
def test_a_batch_job_embeds_and_does_not_resume_with_other_pooling(embedder, tmp_path):
    bodies = [{"input": TEXTS}, {"input": TOO_LONG}]
    lines = [{"custom_id": str(n), "url": "/v1/embeddings", "body": body} for n, body in enumerate(bodies)]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    run_batch(source, output, model=embedder("last_token"))
    records = {record["custom_id"]: record for record in map(json.loads, output.read_text().splitlines())}
    data = records["0"]["response"]["body"]["data"]
    np.testing.assert_allclose([each["embedding"] for each in data], expected("last_token")["plain"], atol=2e-5)
    assert records["1"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(BatchError, match="embedding settings"):
        run_batch(source, output, model=embedder("chat"))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"max_model_len": MAX_LENGTH, "speculative_config": {"method": "ngram"}}, marks=pytest.mark.slow),
        pytest.param({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=pytest.mark.exhaustive),
    ],
)
def test_embeddings_match_with_a_full_context_speculation_and_sharding(tmp_path, options):
    llm = LLM(write(tmp_path, **CASES["every_mode"]), **OPTIONS, **options)
    ours = vectors(llm, TOO_LONG, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(ours, expected("every_mode")["truncated"], atol=2e-5, rtol=2e-5)


def test_a_download_has_the_pooling_file_but_no_other_models_config(tmp_path, monkeypatch):
    remote, cache = write(tmp_path / "remote", **CASES["last_token"]), tmp_path / "cache"
    wanted = {path.relative_to(remote).as_posix() for path in remote.rglob("*.*")}

    def download(repo, allow_patterns, ignore_patterns, **_):
        listing = [*wanted, "onnx/config.json"]
        for name in filter_repo_objects(listing, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (cache / name).parent.mkdir(exist_ok=True, parents=True)
            (cache / name).touch()
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("pallasite.model.checkpoints.hub._commit_of", lambda repo, revision, cache_dir: revision)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments, **keywords: None)
    folder = find_folder("some/model")
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")} == wanted
