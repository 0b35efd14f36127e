"""A worker of `torchrun` on the simulated accelerator. It notes where its probes are fitted."""

import os
import sys
from pathlib import Path
from unittest import mock

import anchorlens as al
from anchorlens.probes.solver import LogisticSolver
from tests.devices.chosen import load_models_here
from tests.study import toy


def devices_of_fits(model, data, out):
    """Run a study, and return the devices of the features in this process's fits."""
    with mock.patch.object(
        LogisticSolver, "solve", autospec=True, side_effect=LogisticSolver.solve
    ) as solve:
        al.run_study(model, data, out=out, **toy.BARE)
    return {call.args[0].features.device for call in solve.call_args_list}


if __name__ == "__main__":
    load_models_here()
    model, folder = sys.argv[1], Path(sys.argv[2])
    # Each worker gets the probes of one data set.
    data = {"one": toy.with_responses(32), "other": toy.with_responses(34)}
    devices = devices_of_fits(model, data, folder / "run")
    (folder / f"rank-{os.environ['RANK']}").write_text(" ".join(map(str, devices)))
