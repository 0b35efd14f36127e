import gc
import os

import pytest
import torch
from hypothesis import settings

from tests.shapes import check_shapes

# Shapes are enforced under pytest only.
check_shapes("anchorlens")

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers, and the processes that they start, would otherwise fight over the same cores.
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects that the imports have made."""
    gc.freeze()


@pytest.fixture(scope="session")
def model():
    """A tiny random Llama: 3 layers, 4 query heads and 2 key-value heads."""
    from tests.tiny import tiny_model

    return tiny_model()
