"""Reading a checkpoint's tokenizer, or copying the user's. Either way the result is our own."""

import copy
import logging
from pathlib import Path
from typing import Any

from anchorlens.errors import AnchorlensError
from anchorlens.models.checkpoints.files import Checkpoint
from anchorlens.models.modules import is_instance

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tekken.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
# Without a vocabulary file, transformers builds a tokenizer with at most this many ordinary tokens.
_PLACEHOLDER_TOKENS = 2
# `AutoTokenizer` gives this class if mistral-common is installed. It has no offsets or template.
_MISTRAL_CLASS = "MistralCommonBackend"
_MISTRAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    """A checkpoint's tokenizer. A PEFT adapter that was saved without one has its base model's."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    base = checkpoint.base or checkpoint
    source = checkpoint if _has_vocabulary(checkpoint) else base
    if not _has_vocabulary(source):
        source.config()  # If the whole checkpoint is unreachable, this raises the better error.
        raise _no_tokenizer(source)
    # The family decides the tokenizer's class, and an adapter's folder does not name the family.
    config = None if source == base else base.config()
    with source.explained():
        if tekken := source.file("tekken.json"):
            return _from_tekken(source, tekken)
        tokenizer = AutoTokenizer.from_pretrained(source.name, config=config, **source.options)
        if is_instance(tokenizer, _MISTRAL_CLASS):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(source.name, **source.options)
    if _is_empty(tokenizer):
        raise _no_tokenizer(source)
    tokenizer.chat_template = tokenizer.chat_template or _template_file(source)
    return tokenizer


def copy_tokenizer(given: Any) -> Any:
    """A copy of a tokenizer, with any changes made in memory, for the bridge to modify."""
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    if isinstance(given, ProcessorMixin):
        tokenizer = copy_tokenizer(given.tokenizer)
        tokenizer.chat_template = given.chat_template or tokenizer.chat_template
        return tokenizer
    if is_instance(given, _MISTRAL_CLASS):
        return read_tokenizer(Checkpoint(str(Path(given._tokenizer_path).parent)))
    if not isinstance(given, PreTrainedTokenizerBase):
        raise AnchorlensError(
            f"tokenizer cannot be a {type(given).__name__}. Pass a transformers tokenizer, such as "
            "AutoTokenizer.from_pretrained(name), or its name or folder."
        )
    if _is_empty(given):
        raise AnchorlensError(
            "This tokenizer has no vocabulary. Its folder lacks the files for one."
        )
    return copy.deepcopy(given)


def _is_empty(tokenizer: Any) -> bool:
    return len(tokenizer) - len(tokenizer.added_tokens_decoder) <= _PLACEHOLDER_TOKENS


def _has_vocabulary(source: Checkpoint) -> bool:
    # A tokenizer class that the settings name may have files of its own, or need none.
    named = {"tokenizer_class", "auto_map"} & set(source.read_json("tokenizer_config.json"))
    return bool(named) or any(map(source.file, _VOCABULARY_FILES))


def _from_tekken(source: Checkpoint, tekken: Path) -> Any:
    """A fast tokenizer for a checkpoint that has Mistral's `tekken.json`."""
    from transformers import PreTrainedTokenizerFast
    from transformers.integrations.mistral import convert_tekken_tokenizer

    if source.file("tokenizer.json"):
        # Some of Mistral's tokenizer.json files split text by another pattern than tekken.json.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(
            source.name, fix_mistral_regex=True, **source.options
        )
        shipped = tokenizer.chat_template
    else:
        tokenizer = convert_tekken_tokenizer(str(tekken))
        tokenizer.name_or_path = source.name
        shipped = source.read_json("tokenizer_config.json").get("chat_template")
    for role, token in _MISTRAL_TOKENS.items():
        if getattr(tokenizer, role) is None:
            setattr(tokenizer, role, token)
    tokenizer.chat_template = _template_file(source, shipped) or _mistral_template(tekken)
    return tokenizer


def _template_file(source: Checkpoint, otherwise: Any = None) -> Any:
    """The chat template in a file of its own. Text-and-image checkpoints may keep it as JSON."""
    if path := source.file("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    return otherwise or source.read_json("chat_template.json").get("chat_template")


def _mistral_template(tekken: Path) -> str | None:
    try:
        from mistral_common.integrations.chat_templates.chat_templates import (
            convert_tokenizer_to_chat_template,
        )
    except ImportError:
        logging.getLogger(__name__).warning(
            "%s comes with no chat template. To have Mistral's own written for it, run "
            "`pip install --upgrade mistral-common`.",
            tekken,
        )
        return None
    return convert_tokenizer_to_chat_template(tekken)


def _no_tokenizer(source: Checkpoint) -> AnchorlensError:
    return AnchorlensError(
        f"{source.name} has no tokenizer files. Add them with tokenizer.save_pretrained(folder), "
        "or name a tokenizer in load_model(..., tokenizer=...)."
    )
