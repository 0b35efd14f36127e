"""The two-pathway experiments, the checks on them, and what a run says about each claim.

1. `split_by_subject` divides the rows; `read_untouched` and `read_knockout` collect activations.
2. `analyse` fits the probes on train and gives every row its pathway.
3. The experiments run the model again with those probes as the readout. Each is a function of a
   batch; `select_rows` and `run_experiment` apply them to the rows of a study.
4. `summarize` turns the tables into curves with bands, and `findings` the curves into sentences.
"""

from anchorlens.pathways.analysis import CHECKS, Analysis, analyse
from anchorlens.pathways.claims import Finding, findings
from anchorlens.pathways.experiments import (
    answer_only,
    head_sweep,
    knockout,
    random_knockout,
    random_tokens,
    saliency,
    token_patching,
    window_sweep,
)
from anchorlens.pathways.measures import delta_p, flipped, question_dependence
from anchorlens.pathways.positions import (
    DEFAULT_POSITION,
    POSITIONS,
    probes_at,
    read_knockout,
    read_untouched,
)
from anchorlens.pathways.split import choose_donors, split_by_subject
from anchorlens.pathways.stages import EXPERIMENTS, run_experiment, select_rows
from anchorlens.pathways.summary import summarize
from anchorlens.pathways.tables import TABLES, merge_tables

__all__ = [
    "CHECKS",
    "DEFAULT_POSITION",
    "EXPERIMENTS",
    "POSITIONS",
    "TABLES",
    "Analysis",
    "Finding",
    "analyse",
    "answer_only",
    "choose_donors",
    "delta_p",
    "findings",
    "flipped",
    "head_sweep",
    "knockout",
    "merge_tables",
    "probes_at",
    "question_dependence",
    "random_knockout",
    "random_tokens",
    "read_knockout",
    "read_untouched",
    "run_experiment",
    "saliency",
    "select_rows",
    "split_by_subject",
    "summarize",
    "token_patching",
    "window_sweep",
]
