"""The manual says what the product does."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
from support import ROOT
from support.commands import finish, invoke, start_composer
from support.data import write_jsonl

from llmfoundry.data.encoder import Shortfall

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def _commands_in(block: str, language: str) -> list[list[str]]:
    """In a `console` block, the commands follow a `$`, and the other lines are what they print."""
    if language == "console":
        lines = re.findall(r"^\$ (.*)", block, re.MULTILINE)
    else:
        lines = block.splitlines() if language == "sh" else []
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/extending.md", pytest.param("docs/tutorial.md", marks=pytest.mark.launches)]
)
def test_its_commands_run(page, llama, tmp_path, monkeypatch):
    """With a tiny model. A block that follows a file's name and a colon is that file."""
    monkeypatch.chdir(tmp_path)
    sums = [{"prompt": f"{a} + {b}?", "response": f"Answer: {a + b}"} for a in range(5) for b in range(5)]
    write_jsonl(Path("sums.jsonl"), sums)
    commands = 0
    for name, language, block in re.findall(
        r"(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL
    ):
        if name:
            Path(name).write_text(block)
        for program, *arguments in _commands_in(block, language):
            for file in tmp_path.glob("*.yaml"):
                file.write_text(file.read_text().replace(MODEL, llama))
            if program == "llmfoundry":
                invoke(*arguments)
            elif program == "composer":
                done = finish(start_composer(*arguments))
                assert done.returncode == 0, done.stderr
            commands += program in ("llmfoundry", "composer")
        if language == "python" and not name:
            exec(block, {})
    assert commands >= 6


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?]\((docs/\w+\.md)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert {ROOT / each for each in listed} == set(ROOT.glob("docs/*.md"))


def test_every_extra_is_listed():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(extras) <= _names_in_first_columns("installation.md")


def test_every_warning_is_listed():
    """A type is found where it is a `Shortfall`, or the literal first argument of a `Notice`."""
    source = "".join(file.read_text() for file in ROOT.glob("llmfoundry/**/*.py"))
    types = {*re.findall(r'Notice\(\s*"(\w+)"', source), *(each.name.lower() for each in Shortfall)}
    assert types <= _names_in_first_columns("checks.md")


def _names_in_first_columns(page: str) -> set[str]:
    cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, heading in (each.partition("#") for each in re.findall(r"]\((?!http)([^)]+)\)", page.read_text())):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if heading else []
        assert not heading or heading in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_init_keeps_what_is_there(tmp_path):
    (tmp_path / "tickets.jsonl").write_text("mine")
    assert "is kept" in invoke("init", tmp_path, status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
