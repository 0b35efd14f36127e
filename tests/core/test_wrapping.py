"""transformers and PEFT models that the user holds."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import anchorlens as al
from anchorlens.models import describe, fingerprint, tokenizer_of
from anchorlens.models.adapters.checks import can_pick_tokens
from anchorlens.models.loading import as_model
from tests.core.oracle import close, ragged_batch
from tests.tiny import CHAT, save_tiny, slow, tiny_module, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = torch.tensor([[0, 17, 230, 45, 9, 120, 77, 5, 31]])
BATCH, ANSWER = ragged_batch("left"), al.LogProb("answer")
EVERY_LAYER = {
    "llama": ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "embed_tokens"],
    "gpt2": ["c_attn", "c_proj", "c_fc", "wte", "wpe"],
    "phi3": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
    "gpt_neox": ["query_key_value", "dense", "dense_h_to_4h", "embed_in"],
}


def wrap(module):
    return al.load_model(module, tokenizer=tiny_tokenizer())


def lora(targets, **options):
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)


def adapted(family="llama", config=None, base=None):
    torch.manual_seed(1)
    base = tiny_module(family) if base is None else base
    head = next(n for n, part in base.named_modules() if part is base.get_output_embeddings())
    return peft.get_peft_model(base, config or lora([*EVERY_LAYER[family], head])).eval()


@torch.no_grad()
def assert_same_logits(model, held):
    """Compare what anchorlens reads from `model` with what `held` itself computes."""
    found = al.read(model, al.Batch(TOKENS, {}), lambda logits, _: logits)
    close(found, held(TOKENS).logits.float(), 1e-3)


def snapshot(module):
    return (
        [
            (name, type(part), part.training, set(vars(part)))
            for name, part in module.named_modules()
        ],
        [(name, id(w), w.requires_grad, w.grad) for name, w in module.named_parameters()],
        [len(part._forward_hooks) + len(part._forward_pre_hooks) for part in module.modules()],
        {name: weight.tolist() for name, weight in module.state_dict().items()},
        module.config.to_dict(),
        module.config._attn_implementation,
    )


def train_step(module):
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    module(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(weights, lr=0.1).step()


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", *slow("gpt_neox", "phi3", "gemma3_text", "mixtral")]
)
def test_a_held_model_is_shared_and_left_as_it_was(family, tmp_path):
    folder = save_tiny(tmp_path / "model", family)
    held = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa")
    written = held.generate(TOKENS, max_new_tokens=3, do_sample=False)
    held.train().get_input_embeddings().requires_grad_(False)
    before, seed = snapshot(held), torch.get_rng_state()

    model = al.load_model(held)
    assert torch.equal(seed, torch.get_rng_state())
    named = al.load_model(folder, device="cpu")
    curves = [al.sweep(m, BATCH, al.Knockout("span"), ANSWER) for m in (model, named)]
    al.attribute(model, BATCH, al.Knockout("span"), ANSWER)
    assert curves[0].route == "engine"
    assert curves[0].effect.abs().max() > 0.01
    close(curves[0].effect, curves[1].effect)
    assert fingerprint(held) == fingerprint(model) == fingerprint(named)
    memory = {weight.data_ptr() for weight in model.original_model.parameters()}
    assert all(weight.data_ptr() in memory for weight in held.parameters())

    assert snapshot(held) == before
    assert torch.equal(held.eval().generate(TOKENS, max_new_tokens=3, do_sample=False), written)
    held.save_pretrained(tmp_path / "again")
    again = al.load_model(tmp_path / "again", tokenizer=folder, device="cpu")
    assert fingerprint(again) == fingerprint(named)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_processing_or_casting_the_bridge_spares_the_held_model(family):
    held = tiny_module(family)
    for weight in held.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    before, model = snapshot(held), wrap(held)
    model.enable_compatibility_mode()
    wrap(held).to(torch.bfloat16)
    assert snapshot(held) == before
    held.double()
    with pytest.raises(al.AnchorlensError, match="Wrap it again"):
        al.read(model, BATCH, ANSWER)


@pytest.mark.parametrize("family", ["llama", "gpt2", *slow("phi3", "gpt_neox")])
def test_lora_takes_effect_at_every_site(family):
    held = adapted(family)
    before, model = snapshot(held), wrap(held)
    assert_same_logits(model, held)
    assert snapshot(held) == before
    base = held.get_base_model().get_input_embeddings().weight
    assert base.data_ptr() in {weight.data_ptr() for weight in model.parameters()}

    # PEFT would merge into both of two tied matrices.
    untied = copy.deepcopy(held)
    head = untied.get_output_embeddings().base_layer
    head.weight = torch.nn.Parameter(head.weight.clone())
    merged = wrap(untied.merge_and_unload())
    edits = {site: al.Ablate("span", site) for site in ("k", "v", "z", "mlp_out", "resid_pre")}
    edits["edges"] = al.Knockout("span")
    found, expected = (al.sweep(m, BATCH, edits, ANSWER) for m in (model, merged))
    assert found.route == "engine"
    close(found.intervened, expected.intervened, 1e-3)
    gradients = [al.attribute(m, BATCH, edits["z"], ANSWER).effect for m in (model, merged)]
    close(*gradients, 1e-2)
    close(model.blocks[1].attn.W_O, merged.blocks[1].attn.W_O)
    close(model.unembed.W_U, merged.unembed.W_U)
    with pytest.raises(al.AnchorlensError, match="merge_and_unload"):
        model.enable_compatibility_mode()


@pytest.mark.parametrize(
    "config",
    [
        lora(["qkv_proj", "o_proj"], use_dora=True),
        lora(["o_proj"], modules_to_save=["lm_head", "norm"], lora_dropout=0.5),
        lora(["qkv_proj"], trainable_token_indices=[17, 45]),
        peft.IA3Config(target_modules=["qkv_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
    ids=["dora", "saved modules", "trainable tokens", "ia3"],
)
def test_other_adapters_follow_training(config):
    held = adapted("phi3", config)
    model = wrap(held)
    for _ in range(2):
        train_step(held)
        assert_same_logits(model, held)


@pytest.mark.parametrize("family", ["gpt2", *slow("gpt_neox")])
def test_the_bridge_follows_the_adapters(family):
    held, base = adapted(family), tiny_module(family)
    model, first = wrap(held), fingerprint(held)
    with held.disable_adapter():
        assert_same_logits(model, base)
        assert fingerprint(model) == fingerprint(base)
    held.add_adapter("other", lora(EVERY_LAYER[family][:2]))
    assert fingerprint(model) == first
    held.eval().set_adapter("other")
    close(model(TOKENS), held(TOKENS).logits, 1e-3)
    assert fingerprint(model) != first
    train_step(held)
    assert_same_logits(model, held)
    held.merge_adapter()
    assert_same_logits(model, held)
    with held.disable_adapter():
        before = snapshot(held)
        assert_same_logits(model, base)
        assert snapshot(held) == before


def test_the_strength_of_an_adapter_counts_in_the_fingerprint():
    weak, strong = (adapted(config=lora(["q_proj"], lora_alpha=alpha)) for alpha in (4, 8))
    assert fingerprint(weak) != fingerprint(strong)


@pytest.mark.parametrize("family", ["gpt_neox", *slow("llama", "gpt2")])
def test_the_bridge_follows_training_casting_and_resizing(family):
    held = tiny_module(family)
    model, seen = wrap(held), []
    changes = [
        lambda: train_step(held),
        lambda: [weight.data.mul_(0.5) for weight in held.parameters()],
        held.double,
        lambda: held.resize_token_embeddings(420, mean_resizing=False),
    ]
    for change in changes:
        change()
        for given in (model, held):
            assert_same_logits(given, held)
    assert (describe(model).dtype, describe(model).d_vocab) == ("float64", 420)
    model.add_hook("blocks.0.hook_resid_pre", lambda x, hook: seen.append(x.dtype))
    held.float()
    model(TOKENS)
    model.reset_hooks()
    model(TOKENS)
    assert seen == [torch.float32]


def test_a_deep_copy_of_the_bridge_is_its_own_model():
    held = tiny_module()
    expected, twin = held(TOKENS).logits, copy.deepcopy(wrap(held))
    train_step(held.double())
    close(twin(TOKENS), expected)


@pytest.mark.parametrize("path", ["layers.1", "layers.1.mlp", "layers.0.self_attn.o_proj", "norm"])
def test_the_users_hooks_fire_until_they_are_removed(path):
    held, calls = tiny_module(), []
    model, plain = wrap(held), held(TOKENS).logits
    part = held.model.get_submodule(path)
    with part.register_forward_hook(lambda _, __, output: calls.append(1) or output + 1):
        as_model(model)
        assert not calls
        assert (held(TOKENS).logits - plain).abs().max() > 0.1
        assert_same_logits(model, held)
        assert al.route(model).name == "plain"
    assert_same_logits(model, held)
    assert al.route(model).name == "engine"


@pytest.mark.parametrize("path", ["layers.2", "layers.2.mlp.down_proj", "norm"])
def test_the_users_backward_hooks_change_the_gradients(path):
    """Every path from the edit to the readout goes through the hooked module."""
    held, edit = tiny_module(), al.Ablate("all", "mlp_post").at(2 if "mlp" in path else 1)
    work = wrap(held), ragged_batch(), edit, al.LogProb("answer")
    part = held.model.get_submodule(path)
    untouched = al.attribute(*work).effect.nan_to_num()
    assert untouched.any()
    with part.register_full_backward_pre_hook(lambda _, grads: (3 * grads[0],)):
        close(al.attribute(*work).effect.nan_to_num(), 3 * untouched, 1e-3)
    seen = []
    with part.register_full_backward_hook(lambda *_: seen.append(1)):
        close(al.attribute(*work).effect.nan_to_num(), untouched, 1e-3)
    assert seen


def test_a_held_model_unembeds_only_the_tokens_that_are_read():
    assert can_pick_tokens(al.models.adapt(wrap(tiny_module())))


def test_what_cannot_be_reproduced_is_refused():
    virtual = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    activated = lora(["q_proj"], task_type="CAUSAL_LM", alora_invocation_tokens=[5])
    hooked, patched, doubled = tiny_module(), tiny_module(), tiny_module()
    hooked.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
    forward = patched.model.layers[1].forward
    patched.model.layers[1].forward = lambda *args, **kwargs: forward(*args, **kwargs)

    class Doubled(type(attention := doubled.model.layers[0].self_attn)):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)[0], None

    attention.__class__ = Doubled
    for held, reason in [
        (adapted(config=virtual), "virtual tokens"),
        (adapted(config=activated), "some tokens only"),
        (hooked, "hook on model.layers.0.self_attn"),
        (patched, "forward method of model.layers.1"),
        (doubled, "logits differ"),
        (tiny_module().model, "AutoModelForCausalLM"),
    ]:
        with pytest.raises(al.AnchorlensError, match=reason):
            wrap(held)


def test_models_as_training_leaves_them():
    held = tiny_module().to(torch.bfloat16)
    held.gradient_checkpointing_enable()
    peft.inject_adapter_in_model(lora(["q_proj", "v_proj"]), held)
    with torch.inference_mode():
        model = wrap(torch.compile(held))
    assert al.route(model).name == "engine"
    close(model(TOKENS).float(), held(TOKENS).logits.float(), 0.1)
    assert al.attribute(model, BATCH, al.Knockout("span"), ANSWER).effect.abs().max() > 0


def test_a_held_model_with_layers_on_disk(tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"lm_head": "cpu", "model.layers": "disk"}
    folder = save_tiny(tmp_path / "model")
    held = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=places, offload_folder=tmp_path / "offload"
    )
    assert_same_logits(held, held)
    assert fingerprint(held) == fingerprint(al.load_model(folder, device="cpu"))


def test_as_model_wraps_once_and_lets_the_model_go(model):
    assert as_model(model) is model
    held = adapted("gpt2")
    bridge, blocks = as_model(held), as_model(held).blocks
    assert as_model(held) is bridge
    assert bridge.blocks is blocks
    references = [weakref.ref(held), weakref.ref(held.get_base_model()), weakref.ref(bridge)]
    del held, bridge, blocks
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    with pytest.raises(al.AnchorlensError, match="not a str"):
        as_model("gpt2")


def test_a_model_that_was_passed_directly_frees_its_memory_when_it_moves():
    held = tiny_module()
    before = snapshot(held)
    al.attribute(as_model(held), BATCH, al.Knockout("span"), ANSWER)
    assert snapshot(held) == before
    memory = StorageWeakRef(held.lm_head.weight.untyped_storage())
    held.half()
    gc.collect()
    assert memory.expired()


def test_the_users_tokenizer_keeps_its_changes_and_gains_none(tmp_path):
    folder = save_tiny(tmp_path, vocab_size=420)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template, tokenizer.pad_token = CHAT, None
    tokenizer.add_tokens(["<fact>"])
    before = tokenizer.backend_tokenizer.to_str(), repr(tokenizer.init_kwargs)
    model = al.load_model(tiny_module(vocab_size=420), tokenizer=tokenizer)
    assert tokenizer_of(model).chat_template == CHAT
    assert model.to_tokens("<fact>").tolist() == [[0, tokenizer.convert_tokens_to_ids("<fact>")]]
    assert (tokenizer.backend_tokenizer.to_str(), repr(tokenizer.init_kwargs)) == before
    assert tokenizer.pad_token is None


def test_a_held_model_finds_its_tokenizer_or_says_what_to_pass(tmp_path):
    folder = save_tiny(tmp_path, chat=True)
    held = adapted(base=transformers.AutoModelForCausalLM.from_pretrained(folder))
    examples = [al.Example("What is the capital of Peru?", "Lima")]
    expected = al.encode(al.load_model(folder), examples).tokens
    assert torch.equal(al.encode(held, examples).tokens, expected)
    assert describe(held).name == str(folder)
    for call in (al.load_model, tokenizer_of):
        with pytest.raises(al.AnchorlensError, match="tokenizer=tokenizer"):
            call(tiny_module())
