"""The figures of sweeps and studies. Each is an ordinary Plotly figure that keeps its data."""

import lazy_loader

# Names load on first use, so that drawing a sweep does not import the study's experiments.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
