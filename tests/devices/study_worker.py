"""A worker of `torchrun` on the simulated accelerator. It notes where its probes are fitted."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import anchorlens as al
from anchorlens.probes.solver import LogisticSolver
from tests.devices.chosen import load_models_here
from tests.study import toy


@contextmanager
def fitting_devices():
    """Yields a set that gains the devices of the features in this block's fits."""
    devices, solve = set(), LogisticSolver.solve

    def noting(solver, *args, **kwargs):
        devices.add(solver.features.device)
        return solve(solver, *args, **kwargs)

    with mock.patch.object(LogisticSolver, "solve", noting):
        yield devices


def devices_of_fits(model, data, out):
    """Run a study, and return the devices of this process's fits."""
    with fitting_devices() as devices:
        al.run_study(model, data, out=out, **toy.BARE)
    return devices


if __name__ == "__main__":
    load_models_here()
    model, folder = sys.argv[1], Path(sys.argv[2])
    # Each worker gets the probes of one data set.
    data = {"one": toy.with_responses(32), "other": toy.with_responses(34)}
    devices = devices_of_fits(model, data, folder / "run")
    (folder / f"rank-{os.environ['RANK']}").write_text(" ".join(map(str, devices)))
