"""The definitions of all experiments, by name."""

from importlib import import_module

from anchorlens.pathways import experiments
from anchorlens.pathways.definition import Check, Experiment, FollowUp

DEFINITIONS: dict[str, Experiment] = {
    name: import_module(f"{experiments.__name__}.{name}").EXPERIMENT for name in experiments.NAMES
}
#: The experiments that run the model on a sample of rows.
SAMPLED: dict[str, Experiment] = {name: e for name, e in DEFINITIONS.items() if e.run}
#: The experiments that run the model on test rows, with the probes as the readout.
EXPERIMENTS: dict[str, Experiment] = {name: e for name, e in SAMPLED.items() if not e.own_probes}
#: The checks that fit further probes on stored activations, and need no model.
CHECKS: dict[str, Check] = {name: e.check for name, e in DEFINITIONS.items() if e.check}
#: The experiments that ask the model each test question a second time.
FOLLOW_UPS: dict[str, FollowUp] = {name: e.ask for name, e in DEFINITIONS.items() if e.ask}
