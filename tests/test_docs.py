"""Every ```sh and ```python block of a page runs, in order, in a small project."""

import os
import re
import subprocess
import sys
from pathlib import Path

import geodata
import pytest
import stack_files

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INPUT_WRITERS = {"maps.md": geodata.write_scene, "stacks.md": stack_files.write_nuclei}
"""The function that adds a page's own inputs to the project's directory."""


def find_code_blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(find_code_blocks, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, project, monkeypatch):
    if page.name in INPUT_WRITERS:
        INPUT_WRITERS[page.name](project.directory)
    monkeypatch.chdir(project.directory)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {}
    for language, code in find_code_blocks(page):
        if language == "python":
            exec(code, namespace)
        else:
            process = subprocess.run(["sh", "-ec", code], capture_output=True, text=True)
            assert process.returncode == 0, f"{code}\n{process.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    """Each link's file exists, and so does the heading that its anchor names."""
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
