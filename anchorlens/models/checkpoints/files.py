"""The files of a checkpoint, in a folder or on the hub, and errors that say what to do."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from anchorlens.arguments import flag, instance
from anchorlens.errors import AnchorlensError, error_summary

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Checkpoint:
    """A folder, or a repository on the hub. `Checkpoint.of` makes one from a user's arguments."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    _files: dict[str, Path | None] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, name_or_folder: Any, revision: Any, trust_remote_code: Any) -> "Checkpoint":
        """Check the arguments that name a checkpoint."""
        if not isinstance(name_or_folder, str | os.PathLike) or not os.fspath(name_or_folder):
            given = "nothing" if name_or_folder == "" else f"a {type(name_or_folder).__name__}"
            raise AnchorlensError(
                f"Expected a model's name on the Hugging Face hub, or its folder, not {given}."
            )
        name = os.path.expanduser(name_or_folder)
        if os.path.isfile(name):
            raise AnchorlensError(f"{name} is a file. Give the folder that holds the model.")
        if revision is not None:
            instance(revision, "revision", str, 'Name a branch, tag or commit, such as "main".')
            if os.path.isdir(name):
                raise AnchorlensError(
                    f"revision chooses among the versions on the hub, but {name} is a folder. "
                    "Leave revision out, or give the model's name on the hub."
                )
        return cls(name, revision, flag(trust_remote_code, "trust_remote_code"))

    @property
    def options(self) -> dict[str, Any]:
        """The arguments for `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def file(self, name: str) -> Path | None:
        """The path of one file, if the checkpoint has it. A file on the hub is downloaded."""
        from transformers.utils import cached_file

        if name not in self._files:
            self._files[name] = None
            # If the whole checkpoint is unreachable, `config` raises the error that says why.
            with suppress(OSError, ValueError):
                path = cached_file(self.name, name, revision=self.revision)
                self._files[name] = Path(path) if path else None
        return self._files[name]

    def read_json(self, name: str) -> dict[str, Any]:
        """The contents of a JSON file, or an empty dict if the checkpoint lacks it."""
        with self.explained():
            return json.loads(path.read_bytes()) if (path := self.file(name)) else {}

    def config(self) -> Any:
        """The transformers config. For a PEFT adapter it is the base model's."""
        from transformers import AutoConfig

        source = self.base or self
        with source.explained():
            return AutoConfig.from_pretrained(source.name, **source.options)

    @cached_property
    def base(self) -> "Checkpoint | None":
        """The base model of a PEFT adapter, or `None` if this checkpoint holds no adapter.

        It is the checkpoint itself if that holds the base model's weights too.
        """
        from transformers.utils import has_file

        if not (adapter := self.read_json(ADAPTER_CONFIG)):
            return None
        if self.file("config.json"):
            with self.explained():
                weights = ("model.safetensors", "model.safetensors.index.json")
                if any(has_file(self.name, name, revision=self.revision) for name in weights):
                    return self
        name = os.path.expanduser(adapter.get("base_model_name_or_path") or "")
        # A relative path starts from wherever the adapter was trained, often a folder above it.
        for parent in (Path(), *Path(self.name).resolve().parents):
            if name and (parent / name / "config.json").is_file():
                return Checkpoint(str(parent / name), None, self.trust_remote_code)
        if not name or os.path.isabs(name) or name.startswith("."):
            raise AnchorlensError(
                f"{self.name} holds a PEFT adapter, and its base model {name!r} cannot be found. "
                f"Set base_model_name_or_path in {ADAPTER_CONFIG} to the base's name or folder."
            )
        return Checkpoint(name, adapter.get("revision"), self.trust_remote_code)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Replace the errors of transformers and the hub with one that says what to do."""
        from safetensors import SafetensorError

        try:
            yield
        except AnchorlensError:
            raise
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            advice = self._advice(error)
            raise AnchorlensError(f"Cannot load the model {self.name!r}: {advice}") from error

    def _advice(self, error: Exception) -> str:
        from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

        causes = (error, error.__cause__)
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            return (
                f"it is gated. Accept its licence at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
            return f"it has no revision {self.revision!r}."
        if "trust_remote_code" in str(error):
            return "it comes with its own code. If you trust it, set trust_remote_code."
        if (
            os.path.isdir(self.name)
            or not isinstance(error, OSError)
            or "safetensors" in str(error)
        ):
            return error_summary(error)
        return (
            "it is not a folder, and the Hugging Face hub did not give it. Check the name "
            "(such as HuggingFaceTB/SmolLM2-135M-Instruct) and your connection. If it is "
            "gated or private, run `hf auth login` or set HF_TOKEN."
        )
