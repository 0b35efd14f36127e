"""The Python blocks of the README and of each page run, in order, in an empty folder."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def program(text):
    """The blocks' code at the lines that it has in the page, so that a traceback points there."""
    code = ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {page.name: program(page.read_text("utf-8")) for page in PAGES}


def test_only_python_blocks_run_and_they_keep_their_lines():
    text = "Text\n```python\na = 1\n```\n```py\nnot this\n```\n```python\nb = 2\n```\n"
    assert program(text) == "\n\na = 1\n\n\n\n\n\nb = 2\n"


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, code in PROGRAMS.items() if code])
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Where a page shows a figure, no browser should open.
    monkeypatch.setattr("plotly.io.show", lambda *_, **__: None)
    script = tmp_path / f"{page}.py"
    script.write_text(PROGRAMS[page], "utf-8")
    runpy.run_path(str(script), run_name="__main__")
