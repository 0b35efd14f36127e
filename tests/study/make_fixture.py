"""Write the saved run and detector that later releases must open.

    python -m tests.study.make_fixture

Run it once, when the format number goes up. It refuses to replace a fixture that exists.
"""

import shutil
from contextlib import chdir
from pathlib import Path

import anchorlens as al
from anchorlens.study.storage.folder import FORMAT
from tests.study import toy

FIXTURES = Path(__file__).parent / "fixtures"


def main():
    folder = FIXTURES / f"format-{FORMAT}"
    folder.mkdir(parents=True)
    model = al.load_model(toy.save_speaker(folder / "model"))
    # The name is saved with the run, and should not be a path on one machine.
    model.cfg.model_name = "toy"
    with chdir(folder):
        study = al.run_study(model, {"toy": toy.half_known(model, 48)}, out="run", **toy.SETTINGS)
        study.report.unlink()
        (study.folder / ".lock").unlink(missing_ok=True)
        for stored in ("shards", "analysis"):
            shutil.rmtree(study.folder / stored)


if __name__ == "__main__":
    main()
