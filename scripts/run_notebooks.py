"""Run the tutorials and store their outputs, with figures as PNG so that GitHub shows them.

    python scripts/run_notebooks.py [NOTEBOOK ...]

Needs `anchorlens[docs]` and Chrome or Chromium. Run the fifth under TransformerLens 3.9, which has
both model classes.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
WIDGET = "application/vnd.jupyter.widget-view+json"


def main() -> None:
    os.environ["PLOTLY_RENDERER"] = "png"
    for path in [Path(name) for name in sys.argv[1:]] or sorted(NOTEBOOKS.glob("*.ipynb")):
        run(path)
        print(f"{path.name}: {path.stat().st_size // 1000} kB")


def run(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook, timeout=1800, coalesce_streams=True, record_timing=False, store_widget_state=False
    )
    with TemporaryDirectory() as folder:
        client.execute(cwd=folder)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if is_result(output)]
    nbformat.write(notebook, path)


def is_result(output: nbformat.NotebookNode) -> bool:
    """Progress bars and warnings describe the machine that ran the notebook."""
    return output.get("name") != "stderr" and WIDGET not in output.get("data", {})


if __name__ == "__main__":
    main()
