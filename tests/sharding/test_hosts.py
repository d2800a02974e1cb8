"""Real processes, on loopback, that run one model together."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tiny
from situations import write_draft_model

from pallasite import LLM, SamplingParams, run_batch

OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 16, "max_num_seqs": 4}
PROMPTS = [tiny.random_prompt(length) for length in (5, 30, 12)]
# At this temperature the noise often decides, so that even an unrelated draft model is sometimes right.
PARAMS = {"max_tokens": 12, "temperature": 3, "seed": 1, "logprobs": 0, "ignore_eos": True, "hidden_states": [0]}
SCRIPT = """
import json, sys
from pallasite import LLM, SamplingParams
folder, options, prompts, params = json.loads(sys.argv[1])
try:
    llm = LLM(folder, **options)
except Exception:
    sys.stdin.read()  # as in a notebook, the process outlives the error
results = llm.generate(prompts, SamplingParams(**params))
outputs = [result.outputs[0] for result in results]
print("RESULT", json.dumps({
    "outputs": [[o.token_ids, o.cumulative_logprob, o.hidden_states[0].sum().item()] for o in outputs],
    "drafted": sum(result.metrics.num_draft_tokens for result in results),
    "accepted": sum(result.metrics.num_accepted_tokens for result in results),
}))
sys.stdout.flush()
sys.stdin.read()  # and it ends with no close()
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def running(commands, devices=1):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    processes = [subprocess.Popen([sys.executable, *each], env=environment, text=True, **pipes) for each in commands]
    deadline = threading.Timer(180, lambda: [process.kill() for process in processes])  # a deadlock must fail
    deadline.start()
    try:
        yield processes
    finally:
        deadline.cancel()
        for process in processes:
            process.kill()
            process.communicate()


def cluster(folder, tensor, pipeline, count=2, follower=None, **more):
    shared = {"coordinator_address": free_address(), "num_processes": count}
    shared |= OPTIONS | more | {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    options = [shared | {"process_id": rank} | (follower or {} if rank else {}) for rank in range(count)]
    commands = [["-c", SCRIPT, json.dumps([str(folder), own, PROMPTS, PARAMS])] for own in options]
    return running(commands, tensor * pipeline // count)


def result_of(leader):
    line = next((line for line in leader.stdout if line.startswith("RESULT")), None)
    assert line, leader.stderr.read()
    return json.loads(line.removeprefix("RESULT"))


def assert_matches_one_process(result, folder):
    expected = LLM(folder, **OPTIONS).generate(PROMPTS, SamplingParams(**PARAMS))
    for (token_ids, *sums), output in zip(result["outputs"], (each.outputs[0] for each in expected), strict=True):
        assert token_ids == output.token_ids
        np.testing.assert_allclose(sums, [output.cumulative_logprob, output.hidden_states[0].sum()], atol=1e-3)


@pytest.mark.parametrize("layout", [(2, 2, 2), pytest.param((2, 2, 4), marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_processes_match_one_and_end_together(tiny_folder, tmp_path, layout):
    draft = {"model": str(write_draft_model(tmp_path))}  # of which the first stage's processes hold nothing
    with cluster(tiny_folder, *layout, speculative_config=draft) as (leader, *followers):
        result = result_of(leader)
        assert_matches_one_process(result, tiny_folder)
        assert 0 < result["accepted"] < result["drafted"]
        leader.communicate(timeout=60)
        assert not any("RESULT" in follower.communicate(timeout=60)[0] for follower in followers)
        assert {process.returncode for process in (leader, *followers)} == {0}


@pytest.mark.parametrize(
    ("layout", "victim", "how", "message"),
    [
        ((1, 2), 0, signal.SIGKILL, "the leader has died"),
        pytest.param((2, 1), 1, signal.SIGSTOP, "process 1 has been silent for 30 s", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_when_one_process_is_lost_the_other_says_so_and_exits(tiny_folder, layout, victim, how, message):
    with cluster(tiny_folder, *layout) as processes:
        assert_matches_one_process(result_of(processes[0]), tiny_folder)
        processes[victim].send_signal(how)
        survivor = processes[1 - victim]
        status = survivor.wait(60)
        if victim == 0 and status == -signal.SIGABRT:  # JAX watches the leader too, and may notice first
            assert "JAX distributed service detected fatal errors" in survivor.stderr.read()
        else:
            assert status == 3 and message in survivor.stderr.read()


@pytest.mark.parametrize(
    ("follower", "message"),
    [
        ({"max_num_seqs": 5}, "max_num_seqs differs between the leader and process 1"),
        ({"tensor_parallel_size": 4}, "on process 1, tensor_parallel_size=4 and pipeline_parallel_size=1 need 2"),
    ],
)
@pytest.mark.slow
def test_a_failure_to_start_ends_every_process_with_its_cause(tiny_folder, follower, message):
    with cluster(tiny_folder, 2, 1, follower=follower) as processes:
        assert [process.wait(120) for process in processes] == [3, 3]
        assert all(message in process.stderr.read() for process in processes)


@pytest.mark.slow
def test_a_host_in_the_middle_of_a_pipeline_keeps_step_with_both_neighbours(tmp_path):
    folder = tiny.write_llama(tmp_path, num_hidden_layers=3)
    with cluster(folder, 1, 3, count=3) as (leader, *_):
        assert_matches_one_process(result_of(leader), folder)


@pytest.mark.slow
def test_each_host_reads_its_own_part_of_a_saved_model(tiny_folder, tmp_path):
    LLM(tiny_folder, quantization="int8", **OPTIONS).save(tmp_path / "saved")
    with cluster(tmp_path / "saved", 1, 2) as (leader, _):
        assert_matches_one_process(result_of(leader), tmp_path / "saved")


@pytest.mark.slow
def test_a_batch_job_that_loses_a_host_resumes(tiny_folder, tmp_path):
    source, out = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("".join(f"prompt {number}\n" for number in range(120)))
    settings = {"max_tokens": 30, "temperature": 0}
    flags = OPTIONS | settings | {"coordinator_address": free_address(), "num_processes": 2, "tensor_parallel_size": 2}
    command = ["-Pm", "pallasite", "batch", source, "-o", out, "-m", tiny_folder]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    with running([[*command, f"--process-id={rank}"] for rank in range(2)]) as (leader, follower):
        while not (out.exists() and out.stat().st_size):
            assert leader.poll() is None, leader.stderr.read()
            time.sleep(0.01)
        follower.kill()
        assert leader.wait(60) == 3 and "All processes stop" in leader.stderr.read()
    assert 0 < run_batch(source, out, tiny_folder, SamplingParams(**settings), **OPTIONS).num_resumed < 120
    assert sorted(json.loads(line)["line"] for line in out.read_text().splitlines()) == list(range(1, 121))
