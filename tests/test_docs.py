"""The README, the changelog and docs/ stay in step with each other and with the command line."""

import re
import shlex
from pathlib import Path

import typer.main

from tritium.cli.launch_line import OTHER_FLAGS
from tritium.cli.main import app
from tritium.engine.config.translation import SGLANG_NAMES

ROOT = Path(__file__).parents[1]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    """Yield the arguments of each `tritium` command in a page's shell blocks. A synopsis, with brackets, is none."""
    for language, block in CODE_BLOCK.findall(page.read_text("utf-8")):
        if language in ("sh", "console"):
            for line in re.findall(r"(?:^|\$ |&& )tritium ([^&|\n]*)", block.replace("\\\n", " "), re.MULTILINE):
                if "[" not in line:
                    yield shlex.split(line, comments=True)


def test_every_link_and_anchor_resolves():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {link}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {link}"


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in DOCS if f"(docs/{page.name}" not in readme] == []


def test_every_documented_command_has_flags_that_exist():
    parsers = typer.main.get_command(app).commands
    documented = [command for page in PAGES for command in commands(page)]
    assert {name for name, *_ in documented} == parsers.keys()
    for name, *arguments in documented:
        context = parsers[name].make_context(name, arguments)
        assert set(context.meta.get(OTHER_FLAGS, ())) <= set(SGLANG_NAMES), arguments
