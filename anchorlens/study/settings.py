"""Everything that can be set for a study, from Python, the command line or a TOML file."""

import difflib
import tomllib
from collections.abc import Callable, Collection
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)
from pydantic_core import PydanticCustomError

from anchorlens.errors import AnchorlensError
from anchorlens.pathways import experiments

DEFAULT_DATA = "atlas"
#: Enough for all four main figures, in a few minutes on a laptop.
DEFAULT_ROWS = 500
ANALYSES = ("probes", "detectors", "summary")

#: What `skip` can name: the probes at eight further positions, the experiments, and the detectors.
EXPERIMENTS = (
    "positions",
    *(name for name in experiments.NAMES if name not in experiments.ALWAYS_RUN),
    *("detectors", "p_true", "pathway_reweighting"),
)

Options = TypeVar("Options", bound=BaseModel)
_one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def _among(choices: Callable[[], Collection[str]]) -> AfterValidator:
    """Checks a name. The choices are fetched only then, since that may have to import torch."""

    def check(name: str) -> str:
        if name not in choices():
            raise PydanticCustomError("choice", f"Choose from {', '.join(choices())}")
        return name

    return AfterValidator(check)


Skippable = Annotated[str, _among(lambda: EXPERIMENTS)]
Sampled = Annotated[str, _among(lambda: import_module("anchorlens.pathways.registry").SAMPLED)]


def _literal(value: Any) -> Any:
    """A flag's value arrives as text, and to a template the text "false" is true."""
    words = {"true": True, "false": False, "null": None}
    if not isinstance(value, str):
        return value
    return int(value) if value.isdecimal() else words.get(value.lower(), value)


class ModelOptions(BaseModel):
    """How to load and run a model on this machine."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    revision: str | None = None
    """A branch or commit of the model."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code."""
    device: str | None = None
    """Such as cpu, cuda:1 or mps (default: the best at hand)."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The precision of the weights (default: what suits the device)."""
    device_map: str | dict[str, int | str] | None = None
    """Spread the model over devices: auto, balanced, or in TOML a table of modules."""
    max_memory: dict[str, ByteSize] = {}
    """What a device map may use of each device, such as 0=70GiB cpu=200GiB."""
    offload_folder: Path | None = None
    """Where a device map keeps the layers that fit in no device."""
    batch_tokens: PositiveInt | None = None
    """The most tokens in one batch (default: what suits the device)."""

    @property
    def hub_options(self) -> dict[str, Any]:
        """The arguments that say which of a repository's files to load, and how."""
        return self.model_dump(include={"revision", "trust_remote_code"})

    @property
    def engine_options(self) -> dict[str, Any]:
        """The arguments for `options`. Commands show their own progress, by shard."""
        return {"progress": False, **self.model_dump(include={"batch_tokens"}, exclude_none=True)}


class Settings(ModelOptions):
    """The settings of a study. Each is also a key of a TOML file and a flag of the command.

    `run_study` takes them as keyword arguments.

    Example:
        >>> settings = al.study.Settings(model="gpt2", skip=["heads", "detectors"])
        >>> "p_true" in settings.experiments
        False
    """

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face model id, or a local folder."""
    data: Annotated[tuple[str, ...], _one_or_many] = ()
    """Files, hub data sets, atlas, popqa, triviaqa, hotpotqa or nq (default: some of atlas)."""
    limit: PositiveInt | None = None
    """Take a seeded sample of this many rows from each data set."""
    out: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    """The run folder (default: one under runs/, named after the settings)."""
    columns: dict[str, str] = {}
    """Which of your columns holds what, such as question=Frage."""
    prompt: str = "auto"
    """auto, short, chat, few-shot, thinking, or a template that holds {question}."""
    template_arguments: dict[str, Annotated[JsonValue, BeforeValidator(_literal)]] = {}
    """For the chat template, such as enable_thinking=false or reasoning_effort=low."""
    max_new_tokens: PositiveInt | None = None
    """The longest response (default: what suits the prompt)."""
    min_accuracy: Annotated[float, Field(ge=0, le=1)] = 0.02
    """Stop after the first shard if a smaller share of its answers is right."""
    seed: NonNegativeInt = 0
    """Seeds the sample, the split and the random controls."""
    verdict: Literal["balanced", "calibrated"] = "balanced"
    """Whether a probe takes right and wrong answers to be equally common, or as in train."""
    skip: Annotated[tuple[Skippable, ...], _one_or_many] = ()
    """Experiments to leave out."""
    sample: dict[Sampled, PositiveInt] = {}
    """How many rows of each data set an experiment takes, such as heads=64."""
    judge: str | None = None
    """A language model behind an OpenAI-compatible endpoint, to find spans and grade."""
    judge_url: str | None = None
    """The judge's endpoint (default: OPENAI_BASE_URL)."""
    judge_key_env: str | None = None
    """The environment variable that holds the key for that endpoint."""
    shard_rows: PositiveInt = 128
    """The most rows in one shard, which is the work that a kill can cost."""

    @property
    def experiments(self) -> tuple[str, ...]:
        """The experiments that run. Skipping `detectors` also skips its two costly methods."""
        methods = ("p_true", "pathway_reweighting") if "detectors" in self.skip else ()
        skipped = {*self.skip, *methods}
        return tuple(name for name in EXPERIMENTS if name not in skipped)


def make_settings(config: str | Path | None = None, **overrides: Any) -> Settings:
    """Settings from a TOML file, if one is given, with `overrides` on top.

    Raises:
        AnchorlensError: For an unknown key or an unusable value.
    """
    values = {**(_read_toml(Path(config).expanduser()) if config else {}), **overrides}
    settings = validated(Settings, values)
    if (settings.judge_url or settings.judge_key_env) and not settings.judge:
        raise AnchorlensError("A judge's endpoint needs its model too. Name that with --judge.")
    if settings.data:
        return settings
    sample = {"data": (DEFAULT_DATA,), "limit": settings.limit or DEFAULT_ROWS}
    return settings.model_copy(update=sample)


def validated(kind: type[Options], values: dict[str, Any]) -> Options:
    """Build settings, with a short message in place of pydantic's own."""
    try:
        return kind(**values)
    except ValidationError as error:
        lines = [_explain(problem, list(kind.model_fields)) for problem in error.errors()]
        raise AnchorlensError("\n".join(lines)) from None


def locate(model: str) -> str:
    """A model's hub id as it is, or its folder in a form that holds from any other folder."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise AnchorlensError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise AnchorlensError(f"{path} is not valid TOML: {error}.") from None


def _explain(error: Any, known: list[str]) -> str:
    key = str(error["loc"][0])
    if error["type"] != "extra_forbidden":
        return f"Setting {key} cannot be {error['input']!r}. {error['msg']}."
    if close := difflib.get_close_matches(key, known, n=1):
        return f"Unknown setting {key!r}. Did you mean {close[0]!r}?"
    return f"Unknown setting {key!r}. The settings are: {', '.join(known)}."
