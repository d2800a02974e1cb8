"""Time Pallasite, llama.cpp and OpenVINO on the same weights, in turns, and print our ratio to the faster peer.

Run it on an idle machine. A peer takes part if you name the Python of an environment that has it:

    pip install llama-cpp-python                            # compiles llama.cpp for this processor
    pip install openvino-genai optimum-intel nncf torch     # apart from the rest, since it pins transformers

"At most" is the ratio that decoding would have if it read its weights and its cache at the measured bandwidth.

It converts Llama-architecture checkpoints only. With `--gguf FILE ...` Pallasite and llama.cpp read those very files,
and the table also has the time that loading takes, and the peak of memory above that of the imported engine.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from gguf_writing import write_gguf
from workloads import DECODES, PREFILLS

from pallasite.cpu_kernels import library
from pallasite.cpu_kernels.machine import usable_cores

HERE = Path(__file__).parent
Command = list[object]
Figures = dict[str, float]


class Weights(NamedTuple):
    quantization: str | None
    gguf_type: str
    openvino_options: str


HAS_BFLOAT16 = "avx512_bf16" in library.runnable_instruction_sets()  # llama.cpp is then faster on that type
WEIGHTS = {
    "16-bit": Weights(None, "BF16" if HAS_BFLOAT16 else "F16", "--weight-format fp16"),
    "int8": Weights("int8", "Q8_0", "--weight-format int8"),
    "int4": Weights("int4", "Q4_0", "--weight-format int4 --group-size 64 --ratio 1"),
}


def commands_for_model(args: argparse.Namespace, format: str) -> dict[str, Command]:
    weights, stem = WEIGHTS[format], args.converted / Path(args.model).name
    quantization = [weights.quantization] if weights.quantization else []
    commands: dict[str, Command] = {"Pallasite": [sys.executable, HERE / "run_pallasite.py", args.model, *quantization]}
    args.converted.mkdir(parents=True, exist_ok=True)
    if args.llama_cpp:
        if not (source := Path(f"{stem}-F16.gguf")).exists():
            write_gguf(args.model, source)
        file = f"{stem}-{weights.gguf_type}.gguf"
        commands["llama.cpp"] = [
            args.llama_cpp,
            HERE / "run_llama_cpp.py",
            usable_cores(),
            file,
            weights.gguf_type,
            source,
        ]
    if args.openvino:
        export = [f"{stem}-openvino-{format}", args.model, *weights.openvino_options.split()]
        commands["OpenVINO"] = [args.openvino, HERE / "run_openvino.py", usable_cores(), *export]
    return commands


def commands_for_file(args: argparse.Namespace, file: Path) -> dict[str, Command]:
    return {
        "Pallasite": [sys.executable, HERE / "run_pallasite.py", file],
        "llama.cpp": [args.llama_cpp, HERE / "run_llama_cpp.py", usable_cores(), file],
    }


def figures_of(engine: str, command: Command) -> Figures:
    """In a process of its own, so that no idle thread pool disturbs another engine."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{engine} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def print_table(label: str, commands: dict[str, Command], rounds: int, with_loading: bool) -> None:
    turns = [{engine: figures_of(engine, command) for engine, command in commands.items()} for _ in range(rounds)]
    ours, *peers = commands
    print(f"\n| {label} | {' | '.join(commands)} | Ratio | At most |\n{'|---' * (len(commands) + 3)}|")

    def ratio(our_figure: str, peer: str, work: str) -> str:
        if our_figure not in turns[0][ours]:
            return ""
        return f"{statistics.median(turn[ours][our_figure] / turn[peer][work] for turn in turns):.2f}"

    for work in turns[0][peers[0]] if with_loading else [*PREFILLS, *DECODES]:
        medians = {engine: statistics.median(turn[engine][work] for turn in turns) for engine in commands}
        fastest = max(peers, key=medians.__getitem__)
        cells = [f"{value:.1f}" for value in medians.values()]
        cells += [ratio(work, fastest, work), ratio(f"limit of {work}", fastest, work)]
        print(f"| {work} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", metavar="PYTHON")
    parser.add_argument("--openvino", metavar="PYTHON")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--formats", nargs="+", default=list(WEIGHTS), choices=list(WEIGHTS))
    parser.add_argument("--gguf", nargs="+", type=Path, metavar="FILE", help="in place of the model and its formats")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--converted", type=Path, default=Path.home() / ".cache/pallasite-peers", help="the peers' models"
    )
    args = parser.parse_args()
    if not args.llama_cpp and (args.gguf or not args.openvino):
        parser.error("name a peer's Python with --llama-cpp or --openvino; --gguf needs the first")
    for file in args.gguf or ():
        label = f"{file.name}, {file.stat().st_size / 1e6:,.0f} MB"
        print_table(label, commands_for_file(args, file), args.rounds, with_loading=True)
    for format in () if args.gguf else args.formats:
        print_table(format, commands_for_model(args, format), args.rounds, with_loading=False)


if __name__ == "__main__":
    main()
