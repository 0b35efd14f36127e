"""The HTML templates, with the styles and scripts that are kept beside them."""

from importlib.resources import files
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> str:
    """Fill a template. Every value is escaped, unless the template says that it is safe."""
    return _TEMPLATES.get_template(template).render(**values)


def assets(*names: str) -> str:
    """The text of files that need no filling in, one after the other."""
    return "\n".join((files(__package__) / "templates" / name).read_text("utf-8") for name in names)
