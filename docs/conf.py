"""Sphinx settings. The build needs no network and runs no model."""

import re
from importlib.metadata import version as installed_version
from pathlib import Path
from shutil import copytree, rmtree
from typing import Any

from sphinx.application import Sphinx

project = "anchorlens"
release = installed_version(project)

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "jupyter_execute", "**/.ipynb_checkpoints"]
html_theme = "furo"
html_title = project
html_show_copyright = False

myst_heading_anchors = 3
nb_execution_mode = "off"

default_role = "literal"
add_module_names = False
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_use_ivar = True

DOCS = Path(__file__).parent


def copy_notebooks(_: Sphinx) -> None:
    """Sphinx reads nothing outside this folder."""
    rmtree(DOCS / "notebooks", ignore_errors=True)
    copytree(DOCS.parent / "notebooks", DOCS / "notebooks")


def relink(_: Sphinx, __: str, source: list[str]) -> None:
    """Links between pages and notebooks are written for the repository, where GitHub shows them."""
    source[0] = source[0].replace("](../notebooks/", "](notebooks/").replace("](../docs/", "](../")


def escape_markup(*event: Any) -> None:
    """A bar in a formula, or a star in a tensor's shape, is not reStructuredText."""
    lines = event[-1]
    for i, line in enumerate(lines):
        line = re.sub(r"(`[^`]*`)|\|", lambda found: found[1] or r"\|", line)
        lines[i] = line.replace("*", r"\*") if line.startswith(":vartype") else line


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", copy_notebooks)
    app.connect("source-read", relink)
    app.connect("autodoc-process-docstring", escape_markup, priority=600)  # after napoleon
