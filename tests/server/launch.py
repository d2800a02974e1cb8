"""A real `pallasite serve` process on a free loopback port, for the tests and the load scripts."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Server:
    url: str
    http: httpx.Client
    process: subprocess.Popen | None = None
    log: Path | None = None

    @classmethod
    def at(cls, url, key=None, **more):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return cls(url, httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False), **more)

    def metrics(self):
        """By name without the prefix, and with a label's value after a colon. A label not yet seen reads as 0."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = [sample for family in families for sample in family.samples]
        return Readings({":".join([s.name.removeprefix("pallasite_"), *s.labels.values()]): s.value for s in samples})

    def is_idle(self):
        now = self.metrics()
        return not any(now[name] for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"))


class Readings(dict):
    def __missing__(self, name):
        if ":" not in name:
            raise KeyError(name)
        return 0.0


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s in vain")
        time.sleep(0.02)
    return outcome


@contextlib.contextmanager
def serving(model, *flags, key=None):
    command = [sys.executable, "-m", "pallasite", "serve", str(model), "--port", "0", *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        environment = os.environ | {"PALLASITE_API_KEY": key or ""}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)

        def url():
            if process.poll() is not None or "cannot run" in log.read_text():
                raise RuntimeError(f"the server did not start:\n{log.read_text()}")
            return re.search(r"Ready: .* at (\S+)/v1\n", log.read_text())

        try:
            server = Server.at(wait_until(url, 900)[1], key, process=process, log=log)
            with server.http:
                yield server
        finally:
            process.kill()
            process.wait()
