import jax
import numpy as np
import pytest
import tiny
from typer.testing import CliRunner

from pallasite import LLM
from pallasite.cli import app

jax.config.update("jax_num_cpu_devices", 4)  # virtual ones, for the parallel tests


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def llm(tiny_folder):
    """Shared by many tests, which also shows that none of their bad input leaves it unusable."""
    return LLM(tiny_folder, max_num_batched_tokens=64, max_num_seqs=64)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    words = ["iron", "nickel", "olivine", "crystals", "fell", "from", "the", "sky", "in", "1749", "é", "and\n"]
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join(np.random.RandomState(0).choice(words, 1500)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def command():
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def cheap_drafts(monkeypatch):
    """A tiny model has no tinier draft, so honest costs would turn drafting off."""
    monkeypatch.setattr("pallasite.runtime.startup.DRAFT_OVERHEAD", 0.01)
    monkeypatch.setattr("pallasite.runtime.startup.CPU_BALANCE_ROWS", 50)
