"""Every exported function and class is documented, with an example that runs."""

import doctest
import importlib
import inspect
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock

import anchorlens as al

MODULES = ["", ".study", ".study.report", ".qa", ".pathways", ".detect", ".probes", ".stats"]
MODULES += [".plots", ".models", ".ops"]


def exported():
    found = {}
    for module in (importlib.import_module(f"anchorlens{name}") for name in MODULES):
        own = [n for n, v in vars(module).items() if inspect.getmodule(v) is module]
        for name in getattr(module, "__all__", [n for n in own if not n.startswith("_")]):
            value = getattr(module, name)
            defined_here = getattr(value, "__module__", "").startswith("anchorlens")
            if defined_here and (inspect.isclass(value) or inspect.isroutine(value)):
                found.setdefault(value, f"{module.__name__}.{name}")
    return {name: value for value, name in found.items()}


EXPORTED = exported()


@pytest.mark.parametrize("name", EXPORTED)
def test_a_docstring_has_an_example_and_names_each_argument(name):
    value = EXPORTED[name]
    text, _, example = (value.__doc__ or "").partition(">>> ")
    assert example
    if inspect.isroutine(value):
        signature = inspect.signature(value)
        assert [p for p in signature.parameters if p not in text] == []
        assert signature.return_annotation is None or "Returns" in text or "Yields" in text


@pytest.fixture(scope="module")
def opening():
    """The names that the example in `help(anchorlens)` defines, which other examples use."""
    names = {}
    run(al.__doc__, "anchorlens", names)
    return names | {"np": np, "pd": pd, "torch": torch}


def run(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    test.globs = names
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(test, clear_globs=False).failed


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTED)
def test_the_examples_run(name, opening, request, tmp_path, monkeypatch):
    value = EXPORTED[name]
    members = vars(value).values() if inspect.isclass(value) else ()
    own = [m for m in members if callable(m) or hasattr(m, "__get__")]
    texts = [value.__doc__ or "", *(getattr(m, "__func__", m).__doc__ or "" for m in own)]
    monkeypatch.chdir(tmp_path)
    if any("runs/example" in text for text in texts):
        shutil.copytree(request.getfixturevalue("example_run"), tmp_path / "runs" / "example")
    names = dict(opening)
    for text in texts:
        run(text, name, names)


@pytest.fixture(scope="module")
def example_run(tmp_path_factory, opening):
    """The run that the example of `run_study` makes, which other examples open."""
    base = tmp_path_factory.getbasetemp()
    # Parallel workers share the parent of their folders, so only one of them makes the run.
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "example-run"
    with FileLock(f"{folder}.lock"):
        settings = {"limit": 160, "out": folder, "skip": ["heads", "pathway_reweighting"]}
        return al.run_study("gpt2", "atlas", **settings, progress=False).folder
