"""Times LoRA training in Pallasite and in PEFT, in turns, on the same cores, tokens and adapter shape.

    python scripts/bench_training.py --peft-python VENV/bin/python
    python scripts/bench_training.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct --quantization int4 --workload text

Each side runs in a process of its own, which also gives its peak memory. A side's first step, in which it compiles or
warms up, is not timed. PEFT keeps all its activations. Its base is in float32, which is its fastest on a CPU without
bfloat16 arithmetic; on one with AMX, also try `--peft-dtype bfloat16`.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import time

RANK, LEARNING_RATE, VOCABULARY = 16, 1e-4, 40_000
EXAMPLES_A_STEP = {"text": 1, "chat": 8}


def examples_of(workload, steps):
    """Token ids, and the index of the first that is learned: texts of 512 tokens, or chats whose half is a prompt."""
    generator = random.Random(0)
    examples = []
    for _ in range(steps * EXAMPLES_A_STEP[workload]):
        length = 512 if workload == "text" else generator.randint(48, 208)
        token_ids = [generator.randrange(VOCABULARY) for _ in range(length)]
        examples.append((token_ids, 1 if workload == "text" else length // 2))
    return examples


def pallasite_steps(arguments, examples, batch_size):
    """Yields the number of tokens after each step."""
    from pallasite.finetuning.examples import Example
    from pallasite.finetuning.packing import Packer, Schedule
    from pallasite.model.adapters.base import AdapterBase
    from pallasite.model.checkpoints.loading import Blueprint
    from pallasite.model.training.lora_model import LoRAModel
    from pallasite.model.training.lora_training import LoRATrainer
    from pallasite.sharding.mesh import DeviceGroup

    blueprint = Blueprint.find(arguments.model)
    loaded = blueprint.load([DeviceGroup.first()], quantization=arguments.quantization)
    model = LoRAModel(loaded, AdapterBase.of(blueprint))
    examples = [Example.of(*example) for example in examples]
    packer = Packer.fitted(examples, batch_size, blueprint.config.context_length, model.can_pack)
    steps = Schedule(packer, examples, batch_size, seed=0).steps(epoch=0)
    adapter = model.new_adapter(RANK)
    trainer = LoRATrainer(model, adapter, LEARNING_RATE, len(steps))
    state = trainer.first_state(adapter)
    del adapter
    for rows in steps:
        state, _ = trainer.step(state, list(packer.batches(rows)))
        yield sum(len(example) for row in rows for example in row)


def peft_steps(arguments, examples, batch_size):
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=getattr(torch, arguments.peft_dtype)
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)
    for first in range(0, len(examples), batch_size):
        batch = examples[first : first + batch_size]
        inputs = torch.zeros(len(batch), max(len(token_ids) for token_ids, _ in batch), dtype=torch.long)
        labels = torch.full_like(inputs, -100)
        for row, (token_ids, start) in enumerate(batch):  # padding at the end needs no mask, which would be slower
            inputs[row, : len(token_ids)] = torch.tensor(token_ids)
            labels[row, start : len(token_ids)] = inputs[row, start : len(token_ids)]
        model(inputs, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield sum(len(token_ids) for token_ids, _ in batch)


def measure(arguments):
    [workload] = arguments.workload
    side = pallasite_steps if arguments.side == "pallasite" else peft_steps
    steps = side(arguments, examples_of(workload, arguments.steps + 1), EXAMPLES_A_STEP[workload])
    next(steps)
    start, cpu_start = time.perf_counter(), time.process_time()
    tokens = sum(steps)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "tokens/s": tokens / (time.perf_counter() - start),
        "tokens/CPU s": tokens / (time.process_time() - cpu_start),
        "peak GB": peak_bytes / 1e9,
    }


def compare(arguments, workload):
    pythons = {"pallasite": sys.executable} | ({"peft": arguments.peft_python} if arguments.peft_python else {})
    flags = ["--model", arguments.model, "--workload", workload, "--steps", str(arguments.steps)]
    flags += ["--quantization", arguments.quantization] if arguments.quantization else []
    flags += ["--peft-dtype", arguments.peft_dtype]
    results = {side: [] for side in pythons}
    for _ in range(arguments.rounds):
        for side, python in pythons.items():
            done = subprocess.run([python, __file__, "--side", side, *flags], check=True, stdout=subprocess.PIPE)
            results[side].append(json.loads(done.stdout.splitlines()[-1]))
    medians = {
        side: {name: statistics.median(each[name] for each in runs) for name in runs[0]}
        for side, runs in results.items()
    }
    for side, figures in medians.items():
        print(f"{workload:5} {side:10}", "  ".join(f"{value:7.2f} {name}" for name, value in figures.items()))
    if "peft" in medians:
        print(f"{workload:5} {medians['pallasite']['tokens/s'] / medians['peft']['tokens/s']:.2f} times PEFT's speed")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peft-python", help="a Python with torch, transformers and peft")
    parser.add_argument("--peft-dtype", choices=["float32", "bfloat16"], default="float32", help="of PEFT's base")
    parser.add_argument("--quantization", help="of Pallasite's base")
    parser.add_argument("--workload", nargs="+", choices=EXAMPLES_A_STEP, default=list(EXAMPLES_A_STEP))
    parser.add_argument("--steps", type=int, default=4, help="that are timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=["pallasite", "peft"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(measure(arguments)))
        return
    for workload in arguments.workload:
        compare(arguments, workload)


if __name__ == "__main__":
    main()
