"""The default study's stages as an earlier revision ran them, beside today's.

Each side runs in a process of its own, and reports the seconds that it records for its stages.
A machine's speed drifts over minutes, so each side runs twice, and a stage's faster run counts.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
# The size of the default study, and how many test rows its costly experiments take by default.
ROWS, SAMPLES = 500, {"saliency": 64, "window": 32, "heads": 16}
_STUDY = """
import json, sys
import anchorlens as al
model = al.load_model(sys.argv[1])
al.route(model)
al.run_study(model, progress=False, **json.loads(sys.argv[2]))
"""


def race(revision: str, model: str, rows: int | None) -> None:
    """With fewer rows, the experiments that take a sample shrink in proportion."""
    rows = rows or ROWS
    sample = {name: max(1, round(size * rows / ROWS)) for name, size in SAMPLES.items()}
    archive = ["git", "-C", ROOT, "archive", revision, "--", "anchorlens"]
    with tempfile.TemporaryDirectory() as folder:
        packed = subprocess.run(archive, check=True, stdout=subprocess.PIPE).stdout
        with tarfile.open(fileobj=io.BytesIO(packed)) as files:
            files.extractall(folder, filter="data")
        runs = [_study(Path(code), model, rows, sample) for code in (folder, ROOT, ROOT, folder)]
    then, now = (
        {stage: min(seconds, other["seconds"][stage]) for stage, seconds in run["seconds"].items()}
        for run, other in (runs[::3], runs[1:3])
    )
    # The sweeps and the reweighting stop at this layer, so their times depend on it.
    layers = ([facts["layer"] for facts in run["datasets"].values()] for run in runs[:2])
    print("The chosen layer was {}, and is {} today.\n".format(*layers))
    shared = [stage for stage in then if stage in now]
    for seconds in (then, now):
        seconds["all stages that both have"] = sum(seconds[stage] for stage in shared)
    print(f"| stage, {rows} rows | today | {revision} | ratio |\n|---|---|---|---|")
    for stage in [*shared, *sorted(then.keys() ^ now.keys()), "all stages that both have"]:
        cells = [f"{s[stage]:.2f} s" if stage in s else "" for s in (now, then)]
        ratio = f"{then[stage] / now[stage]:.2f}x" if stage in then and now.get(stage) else ""
        print("|", " | ".join([stage, *cells, ratio]), "|")


def _study(code: Path, model: str, rows: int, sample: dict[str, int]) -> dict[str, Any]:
    """The `study.json` of a run with the package that is in the folder `code`."""
    with tempfile.TemporaryDirectory() as out:
        settings = json.dumps({"limit": rows, "sample": sample, "out": out})
        # -P keeps the working directory, which may hold today's package, off the path.
        command = [sys.executable, "-P", "-c", _STUDY, model, settings]
        path = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path})
        return json.loads(Path(out, "study.json").read_text("utf-8"))
