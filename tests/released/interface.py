"""What a program can see of Pallasite, as plain JSON. It uses only public names, so every release runs it.

interface.json is what the first release gave for `python tests/released/interface.py`, with `tests` on the path.
"""

import dataclasses
import importlib
import inspect
import json
import tempfile
from pathlib import Path

import tiny
import typer.main
from fastapi.testclient import TestClient
from fixtures import cases
from fixtures.families import published
from flax import nnx
from typer.testing import CliRunner

from pallasite import LLM, AsyncLLM, SamplingParams
from pallasite.bench import benchmark, plots
from pallasite.cli import app
from pallasite.server import create_app

STORED = Path(__file__).with_suffix(".json")
SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 1, "max_model_len": 64, "dtype": "float32", "kernels": "xla"}
FAMILIES = [*published.FAMILIES, "llama2_biased"]


def signatures():
    """Of every public function, class and method: its parameters in order, and their defaults."""
    modules = [importlib.import_module(name) for name in ("pallasite", "pallasite.server", "pallasite.bench")]
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    public |= {name: each for name, each in _members(plots) if getattr(each, "__module__", "") == plots.__name__}
    for name, kind in list(public.items()):
        if inspect.isclass(kind) and not issubclass(kind, Exception | dict):
            public |= {f"{name}.{member}": each for member, each in _members(kind)}
    return {name: _parameters(each) for name, each in public.items()}


def flags():
    commands = typer.main.get_command(app).commands
    return {
        name: {flag: repr(each.default) for each in command.params for flag in each.opts if flag.startswith("-")}
        for name, command in commands.items()
    }


def parameter_shapes(folder, family):
    with LLM(cases.write(folder, family), **SMALL) as llm:
        state = nnx.to_flat_state(nnx.state(llm.model))
    return {".".join(map(str, path)): list(param[...].shape) for path, param in state}


def http(folder):
    """The routes, the fields of the bodies, and the names of the metrics."""
    llm = AsyncLLM(folder, **SMALL)
    with TestClient(create_app(llm)) as client:
        described, metrics = client.get("/openapi.json").json(), client.get("/metrics").text
    llm.close()
    bodies = described["components"]["schemas"]
    fields = {}
    for path, methods in described["paths"].items():
        for method, route in methods.items():
            schema = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
            body = bodies[schema["$ref"].rpartition("/")[2]] if schema else {}
            fields[f"{method} {path}"] = sorted(body.get("properties", {}))
    names = [line.split()[2] for line in metrics.splitlines() if line.startswith("# TYPE pallasite_")]
    return fields | {"metrics": sorted(name for name in names if not name.endswith("_created"))}


def seeded_tokens(llm):
    params = SamplingParams(n=2, max_tokens=16, seed=3, top_k=40, top_p=0.9, repetition_penalty=1.2, ignore_eos=True)
    return [output.token_ids for output in llm.chat([{"role": "user", "content": "Hi"}], params)[0].outputs]


def bench_report(llm):
    report = benchmark(llm, input_tokens=8, output_tokens=3, num_requests=2, concurrency=[1], price=1)
    return json.loads(json.dumps(report)) | {"model": "tiny"}


def plan_report():
    line = "plan llama-2-70b --hardware h100 --batch-size 16 --context 1024 --tensor-parallel-size 4 --price 2 --json"
    return json.loads(CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout)


def _members(owner):
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    return [(name, getattr(owner, name, None)) for name in [*dir(owner), *fields] if not name.startswith("_")]


def _parameters(value):
    if not (inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, Exception | dict))):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in parameters
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, LLM(tiny.write_llama(Path(scratch, "tiny")), **SMALL) as tiny_llm:
        parts = {
            "signatures": signatures(),
            "flags": flags(),
            "parameters": {family: parameter_shapes(Path(scratch, family), family) for family in FAMILIES},
            "http": http(Path(scratch, "tiny")),
            "seeded_tokens": seeded_tokens(tiny_llm),
            "bench_version_1": bench_report(tiny_llm),
            "plan_version_1": plan_report(),
        }
    STORED.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(part)}' for name, part in parts.items()) + "\n}\n")
