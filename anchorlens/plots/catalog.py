"""Every figure of a study, defined once: what it draws, its title, and how to read it."""

from anchorlens.drawing.chart import Chart
from anchorlens.drawing.lines import Heads, Histogram, Lines, Scale
from anchorlens.drawing.style import GREY, INK, PATHWAYS, Stroke
from anchorlens.plots.detectors import Comparison, Transfer

_DOTS, _DASH_DOT, _LONG = "2px,3px", "8px,3px,2px,3px", "12px,4px"
_ALL = {"all": Stroke("")}
_WITH_ALL = {**PATHWAYS, "all": Stroke("all rows", _DOTS, "diamond")}
_GAPS = {
    "raw": Stroke("all rows", _DOTS, "diamond-open"),
    "matched": Stroke("like probe score", symbol="diamond"),
}
_VERDICTS = {
    "judged correct": Stroke("judged correct", symbol="triangle-up"),
    "judged wrong": Stroke("judged wrong", _DOTS, "triangle-down-open"),
}
FITTED = {
    "default": Stroke("default"),
    "probe": Stroke("probe", _DASH_DOT, "square", INK),
    "plain_probe": Stroke("plain_probe", _DOTS, "diamond", INK),
}
RANKERS = {**FITTED, "probability_min": Stroke("probability_min", _LONG, "x", GREY)}

_DELTA = Scale("ΔP (points)", guide=0)
_AUROC = Scale("AUROC on test", ".3f", guide=0.5)
_UNIT = {"range": [-0.02, 1.02]}


def _percent(title: str) -> Scale:
    return Scale(f"{title} (%)", settings={"range": [-3, 103], "dtick": 25})


PATHWAY_CHARTS: dict[str, Chart] = {
    "probe_auroc": Lines(
        "Probe AUROC",
        "How well a linear probe on each layer tells right answers from wrong. Chance is 0.5.",
        {"probe_auroc": ""},
        _AUROC,
        {"untouched": Stroke("")},
    ),
    "share": Lines(
        "Size of each pathway",
        "A row is Q-Anchored at a layer if knocking out attention to the exact question tokens "
        "flips that layer's verdict, and A-Anchored if it does not.",
        {"share": ""},
        _percent("Test rows"),
    ),
    "knockout": Lines(
        "ΔP under knockout",
        "The change in the probability of the probe's first verdict. The groups are defined by a "
        "flip, so part of their gap is built in: see the ungrouped distribution.",
        {"knockout": ""},
        _DELTA,
    ),
    "random_knockout": Lines(
        "ΔP under the random control",
        "The same groups, with other tokens of the question knocked out instead. The vertical "
        "scale is its own: compare the numbers, not the slopes.",
        {"random_knockout": ""},
        _DELTA,
    ),
    "accuracy": Lines(
        "Answer accuracy",
        "The share of each pathway's answers that are right.",
        {"accuracy": ""},
        _percent("Right answers"),
    ),
    "idk": Lines(
        "I-don't-know rate",
        "How often the model abstains when it is asked again with leave to do so.",
        {"idk": ""},
        _percent("Abstentions"),
    ),
}

EXPERIMENT_CHARTS: dict[str, Chart] = {
    "popularity": Lines(
        "Popularity of the subject",
        "The geometric mean in each pathway, on a logarithmic axis.",
        {"popularity": ""},
        Scale("Popularity", ",.4~r", settings={"type": "log", "tickformat": "~s"}),
    ),
    "answer_only": Lines(
        "ΔP with the answer alone",
        "The question is dropped, and the probe reads the response by itself.",
        {"answer_only": ""},
        _DELTA,
    ),
    "token_patching": Lines(
        "Token patching",
        "On right answers, words of the question are swapped for another question's while the "
        "answer stays. Swapping random tokens is the control.",
        {
            "patch_subject": "Subject",
            "patch_relation": "Relation",
            "patch_both": "Subject and relation",
            "patch_random": "Random tokens",
        },
        _percent("Verdicts flipped"),
    ),
    "saliency": Lines(
        "Saliency of the exact question tokens",
        "Attention times the gradient of the probe's loss, at the chosen layer, as a smoothed "
        "density. The pathways add up to all rows; two peaks there would suggest two mechanisms.",
        {"saliency_answer": "To the exact answer", "saliency_later": "To all later tokens"},
        Scale("Rows in the bin (%)", ".2f", settings={"rangemode": "tozero"}),
        _WITH_ALL,
        x=Scale("log₁₀ saliency", ".2f"),
        marker=0,
    ),
    "self_awareness": Lines(
        "Self-awareness",
        "A second probe predicts the pathway from untouched activations. It knows something new "
        "only where it beats the first probe's score.",
        {"self_awareness": ""},
        _AUROC,
        {"probe": Stroke("second probe"), "score_alone": Stroke("score alone", _DOTS, "diamond")},
    ),
    "window": Lines(
        "Which layers carry the question",
        "Knockout in a window of layers, read by the probe of the chosen layer, with that "
        "layer's pathways. Windows above the probe cannot reach it.",
        {"window": ""},
        _DELTA,
    ),
    "heads": Heads(
        "Which heads carry the question",
        "Knockout in one head at a time, read by the probe of the chosen layer. Without a "
        "blue head the verdict weakens, and without a red one it hardens. Heads above that layer "
        "cannot reach it.",
    ),
}

CHECK_CHARTS: dict[str, Chart] = {
    "knockout_distribution": Histogram(
        "ΔP before grouping",
        "All test rows at the chosen layer. Two peaks point to two kinds of row; one peak with a "
        "tail means that the flip cuts a single population in two.",
        {"knockout_distribution": ""},
        Scale("Test rows (%)"),
        x=Scale("ΔP (points)", ".0f"),
    ),
    "verdict": Lines(
        "Pathway against verdict",
        "The share of each pathway that the untouched probe had judged correct. Near 100 and 0, "
        "the pathway is the probe's verdict under another name.",
        {"verdict": ""},
        _percent("Judged correct"),
    ),
    "ungrouped": Lines(
        "Mean ΔP without grouping",
        "Over all test rows, so that the exact knockout gains nothing from having chosen them. "
        "Rows that move in opposite directions cancel here, so read it with the distribution.",
        {"knockout": "Exact question tokens", "random_knockout": "Random tokens"},
        _DELTA,
        _ALL,
    ),
    "matched": Lines(
        "Gaps at matched probe score",
        "Q-Anchored minus A-Anchored, over all rows and among rows that the probe scored alike. "
        "A gap that closes when matched was the score's doing.",
        {
            "matched_accuracy": "Accuracy",
            "matched_idk": "I-don't-know rate",
            "matched_answer_only": "ΔP, answer alone",
            "matched_patch_both": "Flips by patching",
        },
        Scale("Q minus A (points)", guide=0),
        _GAPS,
    ),
    "matched_popularity": Lines(
        "Popularity at matched probe score",
        "The same comparison for the subject's popularity. A gap of 1 is a factor of ten.",
        {"matched_popularity": ""},
        Scale("Q minus A (log₁₀)", ".2f", guide=0),
        _GAPS,
    ),
    "refitted": Lines(
        "Frozen and refitted probes under knockout",
        "What refitting wins back was only a shift of the activations. What stays lost is "
        "information that came from the question.",
        {"probe_auroc": ""},
        _AUROC,
        {
            "untouched": Stroke("untouched"),
            "refitted": Stroke("knockout, refitted", _DASH_DOT, "square", INK),
            "frozen": Stroke("knockout, frozen", _DOTS, "diamond", GREY),
        },
    ),
    "baselines": Lines(
        "The probe beside its baselines",
        "A probe on the question alone measures difficulty, not the truth of the answer. "
        "Shuffled labels should stay at chance.",
        {"probe_auroc": ""},
        _AUROC,
        {
            "untouched": Stroke("probe"),
            "question_only": Stroke("question only", _DASH_DOT, "square", INK),
            "answer_length": Stroke("answer length", _LONG, "line-ew", GREY),
            "shuffled": Stroke("shuffled labels", _DOTS, "diamond", GREY),
        },
    ),
    "stability": Lines(
        "Stability of the pathways",
        "The share of each pathway's rows that are in it one layer lower too, and under probes "
        "fitted with another seed.",
        {"stability_layers": "Across layers", "stability_seeds": "Across seeds"},
        _percent("Same pathway"),
    ),
}

DEPENDENCE_CHARTS: dict[str, Chart] = {
    "dependence": Lines(
        "Dependence on the question",
        "The share of the probe's margin that knockout takes away, once the shift that all rows "
        "have in common is removed.",
        {"dependence": ""},
        _percent("Margin lost"),
        _VERDICTS,
    ),
    "dependence_share": Lines(
        "Who is Q-Anchored, by each measure",
        "A measure that is more than the verdict finds Q-Anchored rows on both sides of it.",
        {
            "share_by_verdict": "Verdict flips (the paper's)",
            "dependence_share": "Half the margin lost",
        },
        _percent("Q-Anchored"),
        _VERDICTS,
    ),
    "dependence_groups": Lines(
        "Accuracy and abstention, grouped by dependence",
        "The paper's two comparisons again. Here a row is Q-Anchored if it loses over half of "
        "its margin.",
        {"dependence_accuracy": "Right answers", "dependence_idk": "Abstentions"},
        _percent("Rows"),
    ),
}

DETECTOR_CHARTS: dict[str, Chart] = {
    "detectors": Comparison(
        "Detectors compared",
        "Every method on the same test rows, with 95% intervals. Two intervals can overlap "
        "though one method is ahead: the table has the paired differences.",
    ),
    "roc": Lines(
        "ROC",
        "Right answers accepted against wrong ones accepted, as the threshold falls.",
        {"roc": ""},
        Scale("Right answers accepted", ".1%", settings=_UNIT),
        RANKERS,
        x=Scale("Wrong answers accepted", ".1%", settings=_UNIT),
        diagonal=True,
        marker=0,
    ),
    "calibration": Lines(
        "Calibration",
        "On the diagonal, answers given a probability p are right a share p of the time.",
        {"calibration": ""},
        Scale("Share right", ".2f", settings=_UNIT),
        FITTED,
        x=Scale("Predicted P(correct)", ".2f", settings=_UNIT),
        diagonal=True,
        marker=6,
    ),
    "risk_coverage": Lines(
        "Risk against coverage",
        "The error rate if only the most trusted answers are given. Lower is better.",
        {"risk_coverage": ""},
        Scale("Error rate", ".1%", settings={"rangemode": "tozero", "tickformat": ".0%"}),
        RANKERS,
        x=Scale("Questions answered", ".0%", settings={**_UNIT, "tickformat": ".0%"}),
        marker=0,
    ),
    "transfer": Transfer(
        "Transfer between data sets",
        "The default detector, fitted on one data set's train rows and tested on another's test "
        "rows.",
    ),
}

SECTIONS = {
    "The two pathways": PATHWAY_CHARTS,
    "Experiments": EXPERIMENT_CHARTS,
    "Checks": CHECK_CHARTS,
    "Dependence": DEPENDENCE_CHARTS,
    "Detectors": DETECTOR_CHARTS,
}
CHARTS = {name: chart for charts in SECTIONS.values() for name, chart in charts.items()}
