"""Patch, ablate and knock out activations by anchor. The exports are listed in `__init__.pyi`."""

import lazy_loader

# Names load on first use, so that the primitives never import the study, data sets or Plotly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
