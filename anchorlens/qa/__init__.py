"""From questions to graded answers with anchors: data sets, prompts, grading and spans."""

import lazy_loader

# Grading a string should not have to wait for torch and datasets to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
