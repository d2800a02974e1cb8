"""Whole runs on a tiny model: learning, the held-out loss, and resuming."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tiny
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from pallasite import LLM, CheckpointError, OptionError, SamplingParams, finetune
from pallasite.finetuning.checkpoint import CHECKPOINT_FILE, held_folder
from pallasite.model.training.lora_training import LoRATrainer

RELEASED = Path(__file__).with_name("released")
DATA = [{"prompt": f"{number}:", "completion": "arr" * (1 + number % 3)} for number in range(13)]
SETTINGS = {"epochs": 2, "batch_size": 4, "rank": 2, "target_modules": ["v_proj", "down_proj"], "learning_rate": 0.03}


def run(model, output=None, data=DATA, **changes):
    return finetune(model, data, output, verbose=False, **SETTINGS | changes)


def stop_after(num_steps, error, model, output, **changes):
    step = LoRATrainer.step

    def failing(trainer, state, batches):
        if state.step == num_steps:
            raise error
        return step(trainer, state, batches)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
        patch.setattr(LoRATrainer, "step", failing)
        run(model, output, **changes)
    return output


def write_data(path, data=DATA):
    path.write_text("".join(json.dumps(each) + "\n" for each in data))
    return path


@pytest.fixture(scope="module")
def whole(tiny_folder):
    return run(tiny_folder)


@pytest.fixture(scope="module")
def unfinished(tiny_folder, tmp_path_factory):
    return stop_after(4, KeyboardInterrupt, tiny_folder, tmp_path_factory.mktemp("unfinished"))


def test_the_loss_falls_on_examples_that_were_held_out(whole):
    assert len(whole.losses) == 6
    before, first, second = whole.held_out_losses
    assert second < first < before - 1


@pytest.mark.slow
def test_the_loss_of_packed_examples_is_the_engines_on_their_completions(llm, tiny_folder):
    texts = [[tiny.BOS, *(each["prompt"] + each["completion"]).encode(), tiny.EOS] for each in DATA]
    scores = llm.score([{"prompt_token_ids": text} for text in texts])
    learned = np.concatenate([score[len(each["prompt"]) :] for score, each in zip(scores, DATA, strict=True)])
    loss = run(tiny_folder, epochs=1, eval_data=DATA).held_out_losses[0]
    assert loss == pytest.approx(-learned.mean(), abs=1e-3)


def test_an_interrupted_run_resumes_to_the_same_bits(whole, unfinished, llm, tiny_folder, tmp_path):
    folder = shutil.copytree(unfinished, tmp_path / "adapter")
    stop_after(5, SystemExit, tiny_folder, folder, checkpoint_seconds=0)  # this one gets no time to save
    with pytest.MonkeyPatch.context() as patch:
        steps, step = [], LoRATrainer.step
        patch.setattr(LoRATrainer, "step", lambda *arguments: steps.append(1) or step(*arguments))
        resumed = run(tiny_folder, folder)
    assert len(steps) == 1
    assert (resumed.losses, resumed.held_out_losses) == (whole.losses, whole.held_out_losses)
    assert llm.lora_model().load_adapter(folder).digest() == whole.adapter.digest()
    assert sorted(path.name for path in folder.iterdir()) == ["adapter_config.json", "adapter_model.safetensors"]
    with pytest.raises(OptionError, match="already holds an adapter"):
        run(tiny_folder, folder)


def test_a_checkpoint_of_version_1_resumes(tiny_folder, tmp_path):
    resumed = run(tiny_folder, shutil.copytree(RELEASED / "version_1", tmp_path / "adapter"))
    expected = json.loads((RELEASED / "version_1.json").read_text())
    assert resumed.losses[:4] == expected["losses"][:4]
    np.testing.assert_allclose(resumed.losses, expected["losses"], atol=0.02)
    np.testing.assert_allclose(resumed.held_out_losses, expected["held_out_losses"], atol=0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"rank": 3}, "rank=2, not 3"), ({"data": DATA[1:]}, "other data"), ({"quantization": "int8"}, "quantization")],
)
def test_another_run_never_takes_over_a_checkpoint(unfinished, tiny_folder, changes, message):
    before = (unfinished / CHECKPOINT_FILE).read_bytes()
    with pytest.raises(OptionError, match=f"unfinished run with {message}"):
        run(tiny_folder, unfinished, **changes)
    assert (unfinished / CHECKPOINT_FILE).read_bytes() == before


def test_other_weights_never_take_over_a_checkpoint(unfinished, tmp_path):
    tensors = {name: -tensor for name, tensor in tiny.llama_tensors(tiny.LLAMA).items()}
    with pytest.raises(OptionError, match="unfinished run with other weights"):
        run(tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors), unfinished)


def test_a_damaged_or_later_checkpoint_is_refused_until_overwritten(whole, unfinished, tiny_folder, tmp_path):
    original, path = unfinished / CHECKPOINT_FILE, tmp_path / CHECKPOINT_FILE
    with safe_open(original, "numpy") as file:
        save_file(load_file(original), path, file.metadata() | {"format_version": "2"})
    content = original.read_bytes()
    flipped = content[:-1] + bytes([content[-1] ^ 1])
    for damaged, message in ((path.read_bytes(), "version 2"), (content[:-5], "cut short"), (flipped, "checksum")):
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match=message):
            run(tiny_folder, tmp_path)
    assert run(tiny_folder, tmp_path, overwrite=True).losses == whole.losses


def test_a_folder_in_use_or_with_a_model_is_refused(tiny_folder, tmp_path):
    with held_folder(tmp_path, overwrite=False), pytest.raises(OptionError, match="another run"):
        run(tiny_folder, tmp_path)
    with pytest.raises(OptionError, match="holds a model"):
        run(tiny_folder, tiny_folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 0}, "epochs is 0"),
        ({"epoch": 1}, "no option 'epoch'"),
        ({"max_length": 641}, "context of 640"),
        ({"target_modules": "lm_head"}, "choose from q_proj"),
        ({"held_out": 0.1, "eval_data": DATA}, "one of the two"),
        ({"data": []}, "no examples"),
        ({"data": "missing.jsonl"}, "not a file"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_folder(tiny_folder, tmp_path, changes, message):
    with pytest.raises(OptionError, match=message):
        run(tiny_folder, tmp_path / "adapter", **changes)
    assert not (tmp_path / "adapter").exists()


@pytest.mark.slow
def test_the_command_resumes_a_quantized_run_after_a_kill(tiny_folder, tmp_path):
    flags = ["--quantization=int4", "--epochs=40", "--batch-size=4", "--rank=2", "--checkpoint-seconds=0"]
    arguments = [sys.executable, "-m", "pallasite", "finetune", tiny_folder, "-o", tmp_path / "adapter", *flags]
    arguments += ["--data", write_data(tmp_path / "train.jsonl")]
    with subprocess.Popen(arguments) as process:
        while process.poll() is None and not (tmp_path / "adapter" / CHECKPOINT_FILE).exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Resuming after step" in subprocess.run(arguments, check=True, capture_output=True, text=True).stderr
    whole = finetune(tiny_folder, DATA, tmp_path / "whole", quantization="int4", epochs=40, batch_size=4, rank=2)
    assert whole.losses[-1] < whole.losses[0] - 2
    np.testing.assert_equal(
        *(load_file(tmp_path / each / "adapter_model.safetensors") for each in ("adapter", "whole"))
    )


@pytest.mark.exhaustive
def test_the_defaults_teach_a_real_model_a_style(tmp_path):
    def question(first, second):
        return {"role": "user", "content": f"What is {first} plus {second}?"}

    pairs = [(first, second) for first in range(8) for second in range(8)]
    data = [
        {"messages": [question(*pair), {"role": "assistant", "content": f"Arr, that be {sum(pair)}, matey!"}]}
        for pair in pairs
    ]
    result = finetune(tiny.SMOLLM, data, epochs=4)
    LLM(tiny.SMOLLM).export(tmp_path / "merged", adapter=result.adapter, dtype="bfloat16")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    [answer] = LLM(tmp_path / "merged").chat(chat, SamplingParams(temperature=0, max_tokens=20))
    assert answer.outputs[0].text.startswith("Arr") and answer.outputs[0].text.endswith("matey!")
