"""Real vocabularies and chat templates, read from the packages that ship them."""

import re
from functools import cache
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from shutil import copyfile
from tempfile import TemporaryDirectory

import transformers
from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.tiny import tiny_bridge, tiny_tokenizer

LLAMA_3_MARKS = {
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    9: "<|eot_id|>",
}
_SPECIAL = re.compile(r"<[|｜][^<>\s]+[|｜]>|<\|\w+>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")


def _folder(package):
    return Path(find_spec(package).origin).parent


@cache
def trl_templates():
    return {
        path.stem: path.read_text("utf-8")
        for path in sorted(_folder("trl").glob("chat_templates/*.jinja"))
    }


@cache
def mistral_templates():
    """One for each set of features that mistral-common accepts. Old releases have none."""
    try:
        from mistral_common.integrations.chat_templates import template_generator as generator
    except ImportError:
        return {}
    features = ["spm", "image_support", "audio_support", "thinking_support"]
    features.append("plain_thinking_support")
    efforts = {"reasoning_effort_values": ("none", "high"), "reasoning_effort_default": "none"}
    found = {}
    for version, flags in product(generator.TokenizerVersion, product([False, True], repeat=5)):
        chosen = dict(zip(features, flags, strict=True))
        for more in ({}, efforts):
            try:
                config = generator.TemplateConfig(version=version, **chosen, **more)
            except (ValueError, TypeError):
                continue
            name = "-".join(["mistral-common", version.value, *filter(chosen.get, features)])
            found[name] = generator.build_chat_template(config)
    return found


def with_template(source):
    """The tiny byte-level tokenizer, with a template and the special tokens that it names."""
    tokenizer = tiny_tokenizer(source)
    marks = {*_SPECIAL.findall(source), "<s>", "</s>"}
    tokenizer.add_tokens(sorted(marks), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@cache
def _llama_3_json():
    marks = [LLAMA_3_MARKS.get(n, f"<|reserved_special_token_{n}|>") for n in range(256)]
    ranks = _folder("llama_models") / "llama3" / "tokenizer.model"
    tokenizer = TikTokenConverter(str(ranks)).converted()
    tokenizer.add_special_tokens(marks)
    return tokenizer.to_str()


def llama_3(eos="<|eot_id|>"):
    """Llama 3's vocabulary and chat template."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_llama_3_json()),
        bos_token=LLAMA_3_MARKS[0],
        eos_token=eos,
        chat_template=trl_templates()["llama3"],
    )


def sentencepiece():
    """Mistral 7B's vocabulary, under a template that ends its prompt with a line break."""
    with TemporaryDirectory() as folder:
        model = _folder("mistral_common") / "data" / "tokenizer.model.v1"
        copyfile(model, Path(folder, "tokenizer.model"))
        tokenizer = transformers.LlamaTokenizer.from_pretrained(folder)
    tokenizer.chat_template = trl_templates()["phi3"]
    return tokenizer


def speaking(tokenizer, **overrides):
    """A tiny random Llama with this tokenizer."""
    return give(tiny_bridge(vocab_size=len(tokenizer), **overrides), tokenizer)


def give(model, tokenizer):
    """Set a bridge's tokenizer. It would otherwise load a new one by the same name."""
    name, tokenizer.name_or_path = tokenizer.name_or_path, ""
    tokenizer.init_kwargs |= {"name_or_path": "", "add_bos_token": True}
    model.tokenizer, tokenizer.name_or_path = tokenizer, name
    return model
