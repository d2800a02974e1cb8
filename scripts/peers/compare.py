"""Time Pallasite, llama.cpp and OpenVINO on the same weights, in turns, and print our ratio to the faster peer.

Run it on an idle machine. A peer takes part if you name the Python of an environment that has it:

    pip install llama-cpp-python                            # compiles llama.cpp for this processor
    pip install openvino-genai optimum-intel nncf torch     # apart from the rest, since it pins transformers

"At most" is the ratio that decoding would have if it read its weights and its cache at the measured bandwidth.

It converts Llama-architecture checkpoints only. The peers have no fp8, so that format runs against Pallasite's 16 bits.
With `--gguf`, Pallasite and llama.cpp read the very same files, and the table also has the time that loading takes, and
the peak of memory above that of the imported engine.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from gguf_writing import write_gguf
from turns import Command, Round, loaded, rounds_of
from workloads import DECODES, PREFILLS

from pallasite.cpu_kernels import library
from pallasite.cpu_kernels.machine import usable_cores

HERE = Path(__file__).parent
DECODING_TURNS = 3  # in a round, since they are short and follow the bandwidth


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


def pallasite(*arguments: object) -> Command:
    return [sys.executable, HERE / "run_pallasite.py", *arguments]


def llama_cpp(args: argparse.Namespace, *arguments: object) -> Command:
    return [args.llama_cpp, HERE / "run_llama_cpp.py", usable_cores(), *arguments]


def converted(args: argparse.Namespace, ending: str) -> Path:
    args.converted.mkdir(parents=True, exist_ok=True)
    return args.converted / f"{Path(args.model).name}-{ending}"


def gguf_file(args: argparse.Namespace, type_name: str) -> Path:
    source, file = converted(args, "F16.gguf"), converted(args, f"{type_name}.gguf")
    unfinished = converted(args, "unfinished")  # so that an interrupted run leaves no part of a file under its name
    if not source.exists():
        write_gguf(args.model, unfinished)
        unfinished.rename(source)
    if not file.exists():
        if subprocess.run([args.llama_cpp, HERE / "quantize_gguf.py", source, type_name, unfinished]).returncode:
            sys.exit(f"llama.cpp could not make a file of type {type_name}")
        unfinished.rename(file)
    return file


def gguf_complaint(args: argparse.Namespace) -> str | None:
    """Every name is checked first, since converting and timing take minutes."""
    listing = subprocess.run([args.llama_cpp, HERE / "quantize_gguf.py"], capture_output=True, text=True)
    if listing.returncode:
        cause = listing.stderr.strip().rpartition("\n")[2]
        return f"{args.llama_cpp} cannot list llama.cpp's types ({cause}); it needs a working llama-cpp-python"
    types = listing.stdout.split()
    for name in args.gguf:
        if name.endswith(".gguf"):
            if not Path(name).is_file():
                return f"there is no file {name}"
        elif name.upper() not in types:
            return f"{name!r} is neither a .gguf file nor one of llama.cpp's types: {', '.join(types)}"
    return None


def commands_for_model(args: argparse.Namespace, format: str) -> dict[str, Command]:
    if format == "fp8":
        return {"Pallasite": pallasite(args.model, "fp8"), "In 16 bits": pallasite(args.model)}
    weights = WEIGHTS[format]
    quantization = [weights.quantization] if weights.quantization else []
    commands = {"Pallasite": pallasite(args.model, *quantization)}
    if args.llama_cpp:
        commands["llama.cpp"] = llama_cpp(args, gguf_file(args, weights.gguf_type))
    if args.openvino:
        export = [converted(args, f"openvino-{format}"), args.model, *weights.openvino_options.split()]
        commands["OpenVINO"] = [args.openvino, HERE / "run_openvino.py", usable_cores(), *export]
    return commands


def row_of(work: str, rounds: list[Round]) -> str:
    """Medians. Those of the ratios are of each round's own."""
    rates = {engine: statistics.median(each[engine]["rate"] for each in rounds) for engine in rounds[0]}
    ours, *peers = rates
    fastest = max(peers, key=rates.__getitem__)

    def ratios(figure: str) -> list[float]:
        return [each[ours][figure] / each[fastest]["rate"] for each in rounds]

    cells = [f"{rate:.1f}" for rate in rates.values()]
    cells.append(f"{statistics.median(ratios('rate')):.2f} ({min(ratios('rate')):.2f} to {max(ratios('rate')):.2f})")
    cells.append(f"{statistics.median(ratios('limit')):.2f}" if work in DECODES else "")
    return f"| {work} | {' | '.join(cells)} |"


def print_table(label: str, commands: dict[str, Command], num_rounds: int, with_loading: bool) -> None:
    print(f"\n| {label} | {' | '.join(commands)} | Ratio | At most |\n{'|---' * (len(commands) + 3)}|", flush=True)
    with loaded(commands) as (engines, loading):
        for work in (*PREFILLS, *DECODES):
            count = num_rounds * DECODING_TURNS if work in DECODES else num_rounds
            print(row_of(work, rounds_of(work, engines, count)), flush=True)
    for cost in loading["Pallasite"] if with_loading else ():
        cells = [f"{costs[cost]:.1f}" for costs in loading.values()]
        print(f"| {cost} | {' | '.join(cells)} | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", metavar="PYTHON")
    parser.add_argument("--openvino", metavar="PYTHON")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--formats", nargs="+", default=list(WEIGHTS), choices=[*WEIGHTS, "fp8"])
    parser.add_argument("--gguf", nargs="+", metavar="FILE", help="files, or types such as Q4_K_M to make of the model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--converted", type=Path, default=Path.home() / ".cache/pallasite-peers", help="the peers' models"
    )
    args = parser.parse_args()
    needs_peer = args.formats != ["fp8"]
    if not args.llama_cpp and (args.gguf or (needs_peer and not args.openvino)):
        parser.error("name a peer's Python with --llama-cpp or --openvino; --gguf needs the first")
    for python in (args.llama_cpp, args.openvino):
        if python and not shutil.which(python):
            parser.error(f"there is no Python at {python}; give the path of one that has the peer installed")
    if args.gguf and (complaint := gguf_complaint(args)):
        parser.error(complaint)
    for name in args.gguf or ():
        file = Path(name) if name.endswith(".gguf") else gguf_file(args, name.upper())
        label = f"{file.name}, {file.stat().st_size / 1e6:,.0f} MB"
        commands = {"Pallasite": pallasite(file), "llama.cpp": llama_cpp(args, file)}
        print_table(label, commands, args.rounds, with_loading=True)
    for format in () if args.gguf else args.formats:
        print_table(format, commands_for_model(args, format), args.rounds, with_loading=False)


if __name__ == "__main__":
    main()
