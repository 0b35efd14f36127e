"""The header of a run: the part of its `study.json` that is known before any work."""

import json
from dataclasses import asdict
from importlib.metadata import version
from platform import python_version
from typing import Any

from anchorlens.detect import Provenance
from anchorlens.models import describe
from anchorlens.study.collection import PromptedModel, sample_sizes
from anchorlens.study.settings import Settings
from anchorlens.study.storage.folder import FORMAT

_LIBRARIES = ("anchorlens", "torch", "transformers", "transformer-lens")


def make_header(settings: Settings, prompted: PromptedModel) -> dict[str, Any]:
    """The header of a study with these settings, model and prompt."""
    model, prompt = describe(prompted.model), json.loads(prompted.prompt.to_json())
    provenance = Provenance.of(prompted.model, prompted.prompt)
    return {
        "format": FORMAT,
        "complete": False,
        # The judge's address can hold a password, and people share run folders.
        "settings": settings.model_dump(mode="json", exclude={"judge_url"}),
        "model": asdict(model),
        "prompt": prompt,
        "versions": {"python": python_version(), **{name: version(name) for name in _LIBRARIES}},
        "experiments": sample_sizes(settings),
        # Every stored result depends on these. The model's name is not among them, because the
        # model's folder may move.
        "identity": {
            "model": {"dtype": model.dtype, "class": model.kind, "weights": provenance.weights},
            "prompt": prompt,
            "tokenizer": provenance.tokens,
            "context": model.n_ctx,
            "seed": settings.seed,
            "judge": settings.judge,
        },
    }


def provenance_of(header: dict[str, Any]) -> Provenance:
    """The provenance of a run's detectors, from its header alone."""
    name, model = header["model"]["name"], header["identity"]["model"]
    return Provenance(name, model["dtype"], model["weights"], header["identity"]["tokenizer"])
