"""Studies: from questions to a run folder, and back from the folder to tables and figures."""

import lazy_loader

# The command line reads `settings` from here before it knows whether torch is needed.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
