"""A check on the gaps between the pathways: the probe's score may explain them.

It draws together the curves that other experiments take with `HeldOutRows.gaps`.
"""

from anchorlens.drawing.lines import Scale
from anchorlens.drawing.style import DOTS, Stroke
from anchorlens.pathways import style
from anchorlens.pathways.definition import Experiment

GAPS = {
    "raw": Stroke("all rows", DOTS, "diamond-open"),
    "matched": Stroke("similar probe score", symbol="diamond"),
}

EXPERIMENT = Experiment(
    figures={
        "matched": style.lines(
            {
                "matched_accuracy": "Accuracy",
                "matched_idk": "I-don't-know rate",
                "matched_answer_only": "ΔP, answer alone",
                "matched_patch_both": "Flips by patching",
            },
            "Gaps at matched probe score",
            "Q-Anchored minus A-Anchored, over all rows and among rows that the probe scored "
            "alike. If a gap closes when the rows are matched, the score explains it.",
            Scale("Q minus A (points)", guide=0),
            style.CHECKS,
            GAPS,
        ),
        "matched_popularity": style.lines(
            "matched_popularity",
            "Popularity at matched probe score",
            "The same comparison for the subject's popularity. A gap of 1 is a factor of ten.",
            Scale("Q minus A (log₁₀)", ".2f", guide=0),
            style.CHECKS,
            GAPS,
        ),
    },
)
