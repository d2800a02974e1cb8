"""A job with a LoRA adapter, which is a part of its identity."""

import json

import numpy as np
import pytest
from fixtures import adapters

from pallasite import LLM, BatchError, LoRARequest, RayEngine, RequestError, SamplingParams

SIZES = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 192}
SCORING = SamplingParams(max_tokens=0, prompt_logprobs=0)
# Jobs on disk hold this digest of the adapter "patterns", so it must never change.
DIGEST = "4fa532b789c69cdb349b962df1dcc9cdeabf68a6d2f611a87245e87032f955ec"


@pytest.fixture
def base(tmp_path):
    return adapters.write_base(tmp_path / "base", "patterns")


def written(folder, **changes):
    return LoRARequest("pirate", 1, adapters.write_peft(folder, "patterns", **changes))


def assert_match_peft(logprobs):
    np.testing.assert_allclose(logprobs, adapters.expected("patterns")["logprobs"], rtol=0, atol=2e-4)


def test_a_job_resumes_only_with_the_same_adapter(job, base, tmp_path):
    job.write([{"prompt_token_ids": adapters.TOKENS}] * 2)
    llm = LLM(base, enable_lora=True, max_loras=2, max_lora_rank=7, **SIZES)
    job.run(SCORING, llm, lora_request=written(tmp_path / "first"), limit=1)
    assert json.loads(job.job_file.read_text())["settings"]["adapter"] == DIGEST

    for other in (None, written(tmp_path / "first", lora_alpha=1)):
        with pytest.raises(BatchError, match="a job with another adapter"):
            job.run(SCORING, base, lora_request=other, **SIZES)

    in_memory = llm.lora_model().load_adapter(written(tmp_path / "moved").lora_path)
    assert job.run(SCORING, llm, lora_request=in_memory).num_resumed == 1
    for record in job.records():
        assert_match_peft([entry["logprob"] for [entry] in record["prompt_token_logprobs"][1:]])


def test_a_loaded_model_needs_slots(job, tmp_path):
    with pytest.raises(RequestError, match="enable_lora=True"):
        job.write([{"prompt": "a"}]).run(lora_request=written(tmp_path / "adapter"))
    assert not job.job_file.exists()


@pytest.mark.exhaustive
def test_the_commands_and_ray_engine_take_an_adapter(job, base, tmp_path, command):
    request = written(tmp_path / "adapter")
    flags = ["--adapter", request.lora_path, *(f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items())]
    body = {"prompt": adapters.TOKENS, "max_tokens": 0, "echo": True, "logprobs": 0}
    job.write([{"custom_id": "a", "url": "/v1/completions", "body": body}])
    assert command("batch", base, job.input, "-o", job.output, *flags).exit_code == 0
    [choice] = job.records()[0]["response"]["body"]["choices"]
    assert_match_peft(choice["logprobs"]["token_logprobs"][1:])

    greedy = SamplingParams(max_tokens=12, temperature=0)
    [expected] = LLM(base, enable_lora=True, max_loras=1, **SIZES).generate("Hi", greedy, lora_request=request)
    columns = RayEngine(base, greedy, lora_request=request, **SIZES)({"prompt": np.array(["Hi"])})
    printed = command("generate", base, "Hi", "--raw", "--max-tokens", 12, "--temperature", 0, *flags)
    assert columns["generated_text"] == [expected.outputs[0].text]
    assert printed.stdout_bytes.decode() == expected.outputs[0].text + "\n"
