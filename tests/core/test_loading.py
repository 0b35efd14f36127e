"""Checkpoints, devices and dtypes for `load_model`, and the study's budget for them."""

import json
import shutil
import sys
import tomllib
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import anchorlens as al
from anchorlens import models
from anchorlens.models import fingerprint, load_config, load_empty, load_tokenizer
from anchorlens.models.checkpoints import placement
from anchorlens.study import dry_run
from anchorlens.study.budget import estimate
from anchorlens.study.inputs import Inputs
from tests import tiny
from tests.core.oracle import close
from tests.core.test_wrapping import ANSWER, BATCH, TOKENS, adapted, assert_same_logits, lora
from tests.families import family_module
from tests.tiny import CHAT, HOOKED, save_tiny, tiny_module, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

QUESTIONS = pd.DataFrame({"question": ["What is the capital of Peru?"], "answer": ["Lima"]})
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), chat=True)


def budget(folder, **settings):
    request = Inputs.from_arguments(None, {"model": folder, "data": QUESTIONS, **settings})
    return estimate(request.settings, request.tables())


def from_folder(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("family", "own_tokenizer"), [("llama", True), ("gpt2", False)])
def test_a_peft_folder_loads(family, own_tokenizer, tmp_path):
    base, saved = save_tiny(tmp_path / "base", family), tmp_path / "adapter"
    held = adapted(family, base=from_folder(base))
    held.save_pretrained(saved)
    if own_tokenizer:
        tiny_tokenizer(chat=True).save_pretrained(saved)
    model = al.load_model(saved, device="cpu")
    assert_same_logits(model, held)
    assert fingerprint(model) == fingerprint(held) != fingerprint(al.load_model(base))
    assert models.describe(model).name == str(saved)
    assert load_config(saved).model_type == family
    for tokenizer in (load_tokenizer(saved), model.tokenizer, load_empty(saved).tokenizer):
        assert tokenizer.chat_template == (CHAT if own_tokenizer else None)
    assert dry_run(saved, QUESTIONS).parameters == from_folder(base).num_parameters()


def test_an_adapter_with_added_tokens_loads(folder, tmp_path):
    base = from_folder(folder)
    base.resize_token_embeddings(420, mean_resizing=False)
    held = adapted(config=lora(["q_proj"], modules_to_save=["embed_tokens", "lm_head"]), base=base)
    held.save_pretrained(tmp_path)
    assert_same_logits(al.load_model(tmp_path, device="cpu"), held)


def test_an_unusable_peft_folder_is_refused(folder, tmp_path, monkeypatch):
    def refused(message):
        with pytest.raises(al.AnchorlensError, match=message):
            al.load_model(tmp_path)

    adapted(config=lora(["q_proj"]), base=from_folder(folder)).save_pretrained(tmp_path)
    weights = tmp_path / "adapter_model.safetensors"
    save_file(dict(list(load_file(weights).items())[1:]), weights)
    refused("is incomplete")
    weights.rename(tmp_path / "adapter_model.bin")
    refused("only safetensors")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        refused("pip install peft")
    virtual = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    adapted(config=virtual, base=from_folder(folder)).save_pretrained(tmp_path)
    refused("virtual tokens")
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    refused("Set base_model_name_or_path")


def save_text_and_image(folder, family, text_family):
    text = tiny.SHAPE | tiny.FAMILIES[text_family] | {"vocab_size": 400, "model_type": text_family}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, image_token_index=399, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHAT}))
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "text_family"),
    [
        ("mistral3", "mistral"),
        pytest.param("gemma3", "gemma3_text", marks=pytest.mark.slow),
        pytest.param("llava", "llama", marks=pytest.mark.slow),
    ],
)
def test_a_text_and_image_checkpoint_loads_for_its_text(family, text_family, tmp_path):
    held = save_text_and_image(tmp_path / "base", family, text_family)
    model = al.load_model(tmp_path / "base", device="cpu")
    assert_same_logits(model, held)
    assert model.tokenizer.chat_template == CHAT
    assert fingerprint(model) == fingerprint(held)
    found = al.sweep(model, BATCH, al.Knockout("span"), ANSWER)
    with al.options(route="plain"):
        close(found.effect, al.sweep(held, BATCH, al.Knockout("span"), ANSWER).effect)
    assert found.route == "engine"
    assert found.effect.abs().max() > 0.01
    assert dry_run(tmp_path / "base", QUESTIONS).parameters == held.num_parameters()
    assert set(load_empty(tmp_path / "base").hook_dict) == set(model.hook_dict)

    tuned = adapted(config=lora(["q_proj", "down_proj"]), base=held)
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same_logits(al.load_model(tmp_path / "adapter", device="cpu"), tuned)


@pytest.fixture(scope="module")
def tekken(tmp_path_factory):
    """A Mistral checkpoint with the first 3,000 tokens of a real tekken.json."""
    folder = tmp_path_factory.mktemp("tekken")
    vocabulary = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
    vocabulary["vocab"] = vocabulary["vocab"][:2000]
    vocabulary["config"] |= {"default_vocab_size": 3000, "num_vocab_tokens": 2000}
    (folder / "tekken.json").write_text(json.dumps(vocabulary))
    tiny_module("mistral", vocab_size=3000).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("converted", [False, True])
def test_a_tekken_repository_gives_a_fast_tokenizer(tekken, converted, tmp_path):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    folder = shutil.copytree(tekken, tmp_path / "model")
    if converted:
        load_tokenizer(folder).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(CHAT)
    text = "Who's the mayor of Łódź, in 1984?\n\nMcDonald/I  think."
    expected = Tekkenizer.from_file(folder / "tekken.json").encode(text, bos=True, eos=False)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for model in (al.load_model(folder), al.load_model(from_folder(folder), tokenizer=theirs)):
        batch = al.encode_text(model, [text], {"city": "Łódź"})
        assert batch.tokens[0].tolist() == expected
        assert model.tokenizer.decode(batch.tokens[batch.anchors["city"]]).strip() == "Łódź"
        assert model.tokenizer.chat_template == CHAT
        assert model.tokenizer.eos_token_id == 2
    assert dry_run(folder, QUESTIONS).parameters == from_folder(folder).num_parameters()


@pytest.mark.skipif(
    not find_spec("mistral_common.integrations"), reason="this mistral-common writes no templates"
)
def test_a_tekken_repository_without_a_template_gets_mistrals(tekken):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    found, expected = (
        tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        for tokenizer in (
            load_tokenizer(tekken),
            transformers.AutoTokenizer.from_pretrained(tekken),
        )
    )
    assert found == expected


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma2", "mistral"])
@pytest.mark.parametrize("settings", [False, True])
def test_a_folder_without_a_vocabulary_is_refused(family, settings, tmp_path):
    tiny_module(family).save_pretrained(tmp_path)
    if settings:
        (tmp_path / "tokenizer_config.json").write_text("{}")
    for load in (al.load_model, load_tokenizer, load_empty):
        with pytest.raises(al.AnchorlensError, match="no tokenizer files"):
            load(tmp_path)


@pytest.mark.parametrize("damage", ["missing", "shape", "cut", "pickle"])
def test_a_checkpoint_without_all_its_weights_is_refused(damage, tmp_path):
    path = save_tiny(tmp_path) / "model.safetensors"
    weights, message = load_file(path), "lacks 1 of the weights.*lm_head"
    if damage == "missing":
        save_file({name: w for name, w in weights.items() if "lm_head" not in name}, path)
    elif damage == "shape":
        save_file(weights | {"lm_head.weight": torch.zeros(5, 32)}, path)
    elif damage == "cut":
        path.write_bytes(path.read_bytes()[:-100])
        message = "Cannot load the model"
    else:
        path.rename(tmp_path / "pytorch_model.bin")
        message = "safetensors"
    with pytest.raises(al.AnchorlensError, match=message):
        al.load_model(tmp_path)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_empty_model_has_the_shape_and_sites_of_the_real_one(family, tmp_path):
    edit_json(save_tiny(tmp_path, family, chat=True) / "config.json", dtype="bfloat16")
    model = al.load_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    empty = load_empty(tmp_path)
    assert all(weight.is_meta for weight in empty.parameters())
    assert models.describe(empty) == models.describe(model)
    assert set(empty.hook_dict) == set(model.hook_dict)
    assert models.adapt(empty).end_tokens() == models.adapt(model).end_tokens()
    examples = [al.Example("What is the capital of Peru?", "Lima")]
    assert torch.equal(al.encode(empty, examples).tokens, al.encode(model, examples).tokens)


@pytest.mark.skipif(HOOKED, reason="TransformerLens 3.9 does not load RecurrentGemma.")
def test_a_dry_run_says_why_recurrent_gemma_cannot_run_a_study(tmp_path):
    """TransformerLens computes a constant with a tensor while it wraps this family."""
    family_module("RecurrentGemmaForCausalLM").config.save_pretrained(tmp_path)
    with pytest.raises(al.AnchorlensError, match="by a recurrence or a convolution"):
        dry_run(tmp_path, QUESTIONS)


def test_an_unsupported_family_is_refused_before_its_weights_are_read(tmp_path):
    transformers.CTRLConfig(n_layer=1, n_embd=16, n_head=2, dff=16).save_pretrained(tmp_path)
    for load in (load_empty, al.load_model, budget):
        with pytest.raises(al.AnchorlensError, match=r"CTRLLMHeadModel.*does not support"):
            load(tmp_path)


@pytest.fixture
def gpus(monkeypatch):
    """Pretend to have GPUs, each given as its gigabytes and its compute capability."""

    def install(*cards):
        def card(device=None):
            return cards[device if isinstance(device, int) else 0]

        for name, answer in {
            "is_available": lambda: True,
            "is_bf16_supported": lambda *_, **__: True,
            "current_device": lambda: 0,
            "device_count": lambda: len(cards),
            "get_device_capability": lambda device=None: (card(device)[1], 0),
            "get_device_properties": lambda i: SimpleNamespace(total_memory=card(i)[0] * 1e9),
        }.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(placement, "check_device", placement.parse_device)

    return install


AUTO = {"device_map": "auto"}


@pytest.mark.parametrize(
    ("cards", "settings", "expected"),
    [
        ([(80, 9)], {}, "float32"),
        ([(32, 8)], {}, "bfloat16"),
        ([(32, 7)], {}, "float16"),
        ([(32, 7)], {"device": "cpu"}, "float32"),
        ([(80, 9)], {"dtype": "float16"}, "float16"),
        ([(80, 9), (32, 7)], {"device": "cuda:1"}, "float16"),
        ([(32, 8), (32, 8)], AUTO, "float32"),
        ([(16, 8), (16, 7)], AUTO, "float16"),
        ([(80, 9), (80, 9)], AUTO | {"max_memory": {"0": "30GB", "cpu": "900GB"}}, "bfloat16"),
        ([(32, 8), (32, 8)], {"device_map": {"": 1}}, "bfloat16"),
    ],
)
def test_the_dtype_suits_the_model_and_the_gpus(
    cards, settings, expected, gpus, tmp_path, monkeypatch
):
    transformers.LlamaConfig().save_pretrained(tmp_path)  # 6.7B parameters
    tiny_tokenizer().save_pretrained(tmp_path)
    chosen = []
    monkeypatch.setattr(models.loading, "read_module", lambda *args: chosen.append(args[-1]))
    monkeypatch.setattr(models.loading, "build_bridge", lambda *_: None)
    gpus(*cards)
    al.load_model(tmp_path, **settings)
    assert chosen == [getattr(torch, expected)]
    assert budget(tmp_path, **settings).dtype == expected


def test_the_default_dtype_of_a_device(gpus):
    gpus((16, 7), (80, 9))
    assert models.default_dtype("cuda") == torch.float16
    assert models.default_dtype(torch.device("cuda:1")) == torch.bfloat16
    assert models.default_dtype("cuda", parameters=10**9) == torch.float32
    assert models.default_dtype("cpu") == models.default_dtype("mps") == torch.float32


def test_the_shipped_studies_pin_the_dtype_that_their_sizes_assume():
    studies = (Path(al.__file__).parents[1] / "configs").glob("*.toml")
    assert {tomllib.loads(path.read_text())["dtype"] for path in studies} == {"bfloat16"}


def packed(bits, group):
    weights = {"num_bits": bits, "group_size": group}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}


# The layers have 68.45B weights, and the embeddings and the head take 4.2 GB in 16 bits.
@pytest.mark.parametrize(
    ("scheme", "gigabytes"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 42.7),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 39.5),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 72.7),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 39.8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 39.8),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 72.7),
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.mlp"]}, 129.0),
        (packed(4, 128), 39.5),
        (packed(8, None) | {"ignore": ["re:.*mlp.*"]}, 129.0),
    ],
)
def test_a_quantised_checkpoint_counts_at_its_real_size(scheme, gigabytes, tmp_path):
    transformers.LlamaConfig(**LLAMA_70B).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=scheme)
    found = budget(tmp_path, dtype="bfloat16")
    assert found.weights / 1e9 == pytest.approx(gigabytes, abs=0.1)
    assert "70.55B parameters, quantised" in str(found)


def test_mxfp4_packs_the_experts_only(tmp_path):
    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)
    config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    # 19.1B weights of experts at 4.25 bits, and 1.8B others at 16.
    assert budget(tmp_path, dtype="bfloat16").weights / 1e9 == pytest.approx(13.8, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": 99}, "Cannot use the device 'cuda:99'"),
        ({"device": True}, "must be an integer"),
        ({"device": ""}, "Cannot use the device"),
        ({"device": "auto"}, "device_map='auto'"),
        ({"device": "meta"}, "load_empty"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"dtype": torch.int8}, "quantised checkpoint"),
        ({"dtype": "auto"}, "Choose from"),
        ({"dtype": 16}, "Choose from"),
        ({"device_map": "atuo"}, "Cannot use the device 'atuo'"),
        ({"device_map": {}}, "is empty"),
        ({"max_memory": {"cpu": "1GB"}}, 'device_map="auto"'),
        ({"offload_folder": "spill"}, 'device_map="auto"'),
        (AUTO | {"max_memory": "1GB"}, "Write max_memory="),
        (AUTO | {"max_memory": {"cpu": 70}}, "counts bytes"),
        (AUTO | {"max_memory": {"cpu": "lots"}}, "not an amount"),
        (AUTO | {"max_memory": {99: "1GB"}}, "Cannot use the device 'cuda:99'"),
        ({"trust_remote_code": "false"}, "True or False"),
        ({"revision": 3}, "branch, tag or commit"),
        ({"revision": "step100"}, "is a folder"),
        ({"tokenizer": 3}, "AutoTokenizer"),
    ],
)
def test_an_argument_that_would_be_misread_is_refused(arguments, message, folder):
    with pytest.raises(al.AnchorlensError, match=message):
        al.load_model(folder, **arguments)


def test_what_is_not_a_checkpoint_is_named(folder, model):
    for given, arguments, message in [
        (model, {}, "already a TransformerLens model"),
        (None, {}, "not a NoneType"),
        (torch.nn.Linear(2, 2), {}, "not a Linear"),
        (folder / "model.safetensors", {}, "Give the folder"),
        (tiny_module(), {"dtype": "bfloat16"}, r"dtype does not apply.*model\.to"),
        (tiny_module(), {"device": 0}, "device does not apply"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            al.load_model(given, **arguments)


def test_a_number_is_that_gpu_and_a_tilde_is_the_home_folder(folder, gpus, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"lm_head": "cpu", "model.layers": "disk"}
    model = al.load_model(
        name_or_folder=f"~/{folder.name}", device_map=places, offload_folder="~/spill"
    )
    close(model(TOKENS), from_folder(folder)(TOKENS).logits)
    assert (folder.parent / "spill").is_dir()
    gpus((80, 9), (80, 9))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert placement.Placement.of(0, None, None, None).device == torch.device("cuda:0")
