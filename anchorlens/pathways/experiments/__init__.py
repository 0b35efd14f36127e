"""One module for each experiment. It ends in `EXPERIMENT`, the experiment's whole definition.

To add an experiment, write its module and list it in `NAMES`. This file imports nothing, so that
the command line can read the names at once.
"""

#: In the order in which they run and are reported.
NAMES = (
    "probe",
    "knockout",
    "random_knockout",
    "accuracy",
    "idk",
    "popularity",
    "answer_only",
    "token_patching",
    "saliency",
    "window",
    "heads",
    "verdict",
    "matched",
    "refitted",
    "baselines",
    "self_awareness",
    "dependence",
    "stability",
    "controls",
    "passage",
)
#: These need only the two passes that define the pathways, so `--skip` would save nothing.
ALWAYS_RUN = ("probe", "knockout", "accuracy", "popularity", "verdict", "matched")
