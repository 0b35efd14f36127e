"""Write the saved detector that later releases must load, and the scores that it gives.

    python -m tests.detect.make_fixture

Run it once, when the format number goes up. It refuses to replace a fixture that exists.
"""

from pathlib import Path

import anchorlens as al
from anchorlens.detect.storage import FORMAT
from tests.study import make_fixture, toy

FIXTURES = Path(__file__).parent / "fixtures"
MODEL = make_fixture.FIXTURES / "format-1" / "model"


def main():
    folder = FIXTURES / f"format-{FORMAT}"
    folder.mkdir(parents=True)
    model = al.load_model(MODEL)
    # The name is saved with the detector, and should not be a path on one machine.
    model.cfg.model_name = "toy"
    rows = toy.half_known(model, 72)
    prompt = al.qa.Prompt(al.Template(toy.PROMPT), max_new_tokens=2)
    detector = al.Detector.fit(model, rows[:64], prompt=prompt, built_in=0)
    detector.save(folder)
    asked = rows[64:][["question", "subject"]]
    asked.assign(
        default=detector.score(model, asked)["raw_score"],
        one_pass=detector.score(model, asked, pathway=False)["raw_score"],
    ).to_json(folder / "scores.json", orient="records", indent=2)


if __name__ == "__main__":
    main()
