"""The manual's links lead somewhere, and it names every option and sampling setting."""

import dataclasses
import re
from pathlib import Path

import pytest

import pallasite
from pallasite.runtime.config.options import EngineOptions

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in PAGES[ROOT / "README.md"]
    ] == []


def test_every_public_name_option_and_sampling_setting_is_in_the_manual():
    words = set(re.findall(r"\w+", "\n".join(PAGES.values())))
    fields = [field.name for kind in (EngineOptions, pallasite.SamplingParams) for field in dataclasses.fields(kind)]
    assert [name for name in [*pallasite.__all__, *fields] if name not in words] == []
