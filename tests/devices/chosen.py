"""The device of `on_accelerator.py`: the simulated accelerator, or a GPU if TEST_DEVICE is cuda."""

import os

import torch

SIMULATED = os.environ.get("TEST_DEVICE") != "cuda"

if SIMULATED:
    from tests.accelerator import DEVICE, copies, load_models_here
else:
    DEVICE, copies = torch.device("cuda", 0), None

    def load_models_here():
        """`load_model` uses a GPU by default."""
