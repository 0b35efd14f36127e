"""Patch, ablate and knock out activations by anchor.

Which layers carry the country to its capital? Name the tokens, cut the attention to them in one
window of layers after another, and read the log-probability of the answer:

    >>> import anchorlens as al
    >>> model = al.load_model("gpt2")
    >>> facts = [("Peru", "Lima"), ("Japan", "Tokyo"), ("New Zealand", "Wellington")]
    >>> examples = [
    ...     al.Example(f"The capital of {land} is", city, subject=land, relation="capital")
    ...     for land, city in facts
    ... ]
    >>> batch = al.encode(model, examples, template="{question}")
    >>> curve = al.sweep(model, batch, al.Knockout("subject"), al.LogProb("answer"), al.window(3))
    >>> curve.effect.shape
    torch.Size([3, 12])
    >>> figure = curve.plot()

An anchor says which tokens, an edit what happens to them, a schedule at which layers, and a readout
what is measured. `run_study` builds the two-pathway study on these, and `Detector` scores answers.
The parts of a study are in `al.qa`, `al.pathways` and `al.detect`.

The examples in other docstrings go on from this one: they use its `model`, `examples` and `batch`,
and `torch`, `np` and `pd`. Those that open `runs/example` use the run that `run_study` shows.
"""

import lazy_loader

# Names load on first use, so that the primitives never import the study, data sets or Plotly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
