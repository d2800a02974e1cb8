"""The time from starting Python to the first token, with an empty compilation cache and then a filled one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from models import Config, write_folder
from workers import allocate_as_users_do, turn

SCRIPT = """
import json, sys, time
from pallasite import LLM, SamplingParams
imported = time.time()
llm = LLM(sys.argv[1], load_format="dummy")
loaded = time.time()
llm.generate({"prompt_token_ids": list(range(30))}, SamplingParams(max_tokens=1), use_tqdm=False)
print(json.dumps([imported, loaded, time.time()]))
"""


def first_token_seconds(config: Config) -> Iterator[dict[str, Any]]:
    """Random weights are made on the card, so reading a checkpoint comes on top."""
    allocate_as_users_do()
    folder, environment = write_folder(config), os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp()}
    for cache in ("cold", "warm"):
        with turn(alone=True):
            yield {"cache": cache} | _time_start(folder, environment)


def _time_start(folder: Path, environment: dict[str, str]) -> dict[str, float]:
    start = time.time()
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, folder], env=environment)
    imported, loaded, answered = json.loads(output.splitlines()[-1])
    parts = {"all": answered - start, "import": imported - start, "load": loaded - imported, "step": answered - loaded}
    return {f"{name}_seconds": round(seconds, 1) for name, seconds in parts.items()}
