"""Show that a batch job's memory does not grow with its input: run a million lines on a tiny random model."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny

MARKS = (0.01, 0.1, 0.25, 0.5, 0.75, 1.0)
CACHE_BYTES = 2**24  # the KV cache takes memory as it fills, which would hide the job's own


def write_input(path: Path, lines: int) -> None:
    rows = ({"id": f"row-{index}", "prompt": f"No. {index}", "note": f"{index:07} " * 25} for index in range(lines))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "prompt", "note"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            json.dump(list(rows), file)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def watch(command: list[str], records: Path, lines: int) -> None:
    """Print the job's peak memory so far as its records pass each mark. The last includes writing a table."""
    marks, done, peak, start = list(MARKS), 0, 0, time.perf_counter()
    records.touch()
    with psutil.Popen(command) as job, records.open("rb") as file:
        while marks:
            running = job.poll() is None
            peak = max(peak, job.memory_info().rss if running else 0)
            done += sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))
            while marks and done >= marks[0] * lines and (len(marks) > 1 or not running):
                seconds = time.perf_counter() - start
                print(f"{marks.pop(0):5.0%} answered: peak {peak / 1e6:4.0f} MB, {seconds:5.0f} s", flush=True)
            if not running:
                break
            time.sleep(0.1)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)


def ids_in_order(output: Path) -> list[str]:
    """A table's as they come, and those of JSON records by their line."""
    if output.suffix == ".parquet":
        return pyarrow.parquet.read_table(output, columns=["id"])["id"].to_pylist()
    with output.open(encoding="utf-8", newline="") as file:
        if output.suffix == ".csv":
            return [row["id"] for row in csv.DictReader(file)]
        return [id for _, id in sorted((record["line"], record["id"]) for record in map(json.loads, file))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--input", choices=["jsonl", "json", "csv", "parquet"], default="jsonl")
    parser.add_argument("--output", choices=["jsonl", "csv", "parquet"], default="jsonl")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        input, output = Path(folder, f"in.{args.input}"), Path(folder, f"out.{args.output}")
        model = tiny.write_llama(Path(folder, "model"))
        write_input(input, args.lines)
        print(f"{args.lines:,} lines, {input.stat().st_size / 1e6:,.0f} MB", flush=True)
        flags = ["--max-tokens", "2", "--seed", "0", "--kv-cache-memory-bytes", str(CACHE_BYTES)]
        command = [sys.executable, "-Pm", "pallasite", "batch", str(input), "-o", str(output), "-m", str(model), *flags]
        watch(command, output if args.output == "jsonl" else Path(f"{output}.records"), args.lines)
        if ids_in_order(output) != [f"row-{index}" for index in range(args.lines)]:
            sys.exit("the output does not have exactly one answer for each line, in order")
        print("each line has exactly one answer")


if __name__ == "__main__":
    main()
