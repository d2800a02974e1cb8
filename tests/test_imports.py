"""Imports run one way. Those inside functions count too; those under TYPE_CHECKING never run, and do not."""

import ast
import graphlib
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.MULTILINE)
HEAVY_MODULES = {
    *("fastapi", "gguf", "huggingface_hub", "jax.experimental.pallas", "llguidance", "matplotlib", "orbax"),
    *("pyarrow", "pydantic", "ray", "sentencepiece"),
}


def module_name(path):
    """The other folders are installed inside the package `pallasite`."""
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "pallasite" else ("pallasite", *parts)).removesuffix(".__init__")


FILES = {module_name(path): path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}


def nodes_that_run(node):
    yield node
    only_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if only_for_types else ast.iter_child_nodes(node):
        yield from nodes_that_run(child)


def imported_modules(module):
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in nodes_that_run(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in FILES else source


@pytest.fixture(scope="module")
def imports():
    return {module: FILES.keys() & imported_modules(module) for module in FILES}


def test_the_architecture_page_lists_every_source_folder():
    packages = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    assert packages - {"tests", "scripts"} == set(FOLDERS)


def test_no_module_imports_itself_by_any_path(imports):
    graphlib.TopologicalSorter(imports).prepare()  # its CycleError names the modules


def test_imports_run_down_the_list_of_folders(imports):
    def place(module):
        return FOLDERS.index(FILES[module].relative_to(ROOT).parts[0])

    upward = [(module, other) for module in imports for other in imports[module] if place(other) < place(module)]
    assert upward == []


def test_nothing_heavy_is_imported_before_it_is_used():
    code = textwrap.dedent("""
        import gc, sys
        import pallasite.cli
        print(*sys.modules)
        from pallasite import LLM
        print(*sys.modules)
        assert gc.isenabled()
    """)
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    for_help, for_llm = (set(line.split()) for line in printed.splitlines())
    assert not for_help & {"jax", "tokenizers"}
    assert "jax" in for_llm and not for_llm & HEAVY_MODULES


def test_the_installed_package_is_used_from_the_root_of_a_clone(tmp_path):
    (installed := tmp_path / "pallasite").mkdir()
    for source in [*(ROOT / "pallasite").iterdir(), *(ROOT / folder for folder in FOLDERS[1:])]:
        (installed / source.name).symlink_to(source)
    path = os.pathsep.join([str(tmp_path), sysconfig.get_path("purelib")])
    code = "import pallasite.inputs; print(pallasite.inputs.__file__)"
    without_editable_install = [sys.executable, "-S", "-c", code]
    printed = subprocess.check_output(without_editable_install, cwd=ROOT, env=os.environ | {"PYTHONPATH": path})
    assert Path(printed.decode().strip()).parent == installed
