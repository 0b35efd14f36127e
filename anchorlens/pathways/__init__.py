"""The two-pathway experiments, the checks on them, and what a run says about each claim.

1. `split_by_subject` divides the rows; `read_untouched` and `read_knockout` collect activations.
2. `analyse` fits the probes on train and gives every row its pathway.
3. The experiments run the model again with those probes as the readout. Each is a function of a
   batch; `select_rows` and `run_experiment` apply them to the rows of a study.
4. `summarize` turns the tables into curves with bands, and `findings` the curves into sentences.
"""

import lazy_loader

# Names load on first use, so that the command line can list the experiments without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
