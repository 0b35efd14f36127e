"""A call does what its writer meant, or raises an error that says what to write."""
# ruff: noqa: E501

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import requires

import pandas as pd
import pytest
import torch

import anchorlens as al
from anchorlens import qa
from tests.core import oracle
from tests.core.oracle import close, ragged_batch
from tests.tiny import tiny_model

BATCH, ANSWER, KNOCKOUT = ragged_batch(), al.LogProb("answer"), al.Knockout("span")
EXAMPLE = al.Example("What is the capital of Peru?", "Lima", subject="Peru")


@pytest.fixture(params=["auto", "plain"])
def route(request):
    with al.options(route=request.param):
        yield


@pytest.mark.parametrize(
    "heads", [{1: [3, 0], 2: 1}, [(1, 3), (1, 0), (-1, 1)], torch.tensor([[1, 3], [1, 0], [2, 1]])]
)
def test_heads_by_layer_are_just_those_heads(model, route, heads):
    ablated = al.read(model, BATCH, ANSWER, edit=al.Ablate("span", "z", heads=heads))
    knocked = al.read(model, BATCH, ANSWER, edit=al.Knockout("span", heads=heads))
    for row, (tokens, anchors) in enumerate(oracle.rows_of(BATCH)):
        zeros, cuts = [], []
        for layer, head in [(1, 3), (1, 0), (2, 1)]:

            def zero(z, head=head, span=anchors["span"]):
                z[0, span, head] = 0
                return z

            zeros += oracle.site_hooks(model, "z", layer, zero)
            cuts += oracle.knockout_hooks(anchors["span"], [layer], head)
        for found, hooks in [(ablated, zeros), (knocked, cuts)]:
            logits, _ = oracle.run(model, tokens, hooks)
            close(found[row], oracle.log_prob(logits, tokens, anchors["answer"]))


@pytest.mark.parametrize("make", [lambda **at: al.LogitDiff(5, 9, **at), al.KL])
def test_next_token_readouts_read_where_the_answer_is_predicted(model, make):
    batch = al.encode(model, [EXAMPLE, al.Example(EXAMPLE.question, subject="Peru")])
    found = al.read(model, batch, make(), edit=al.Knockout("subject"))
    expected = al.read(model, batch[0], make(at="answer.before.last"), edit=al.Knockout("subject"))
    close(found, expected.expand(2))
    assert expected.abs() > 1e-3


class Moved(al.Readout):
    """How far an edit moves the values at the answer."""

    def __init__(self, site):
        self.site = site

    def source(self, model):
        return self.site, (model.n_layers - 1,)

    def tokens(self, batch):
        return batch.mask("answer.last")

    def measure(self, reading):
        return reading.mean((reading.values - reading.untouched()).norm(dim=-1))


@pytest.mark.parametrize("site", ["logits", "mlp_out"])
@pytest.mark.parametrize("layers", [[0], [1, 2]])
def test_any_readout_can_ask_for_the_untouched_values(model, route, site, layers):
    with al.options(batch_tokens=2):
        found = al.read(model, BATCH, Moved(site), edit=KNOCKOUT, layers=layers)
    for row, (tokens, anchors) in enumerate(oracle.rows_of(BATCH)):
        runs = [
            oracle.run(model, tokens, h)
            for h in ([], oracle.knockout_hooks(anchors["span"], layers))
        ]
        before, after = (logits[-1] if site == "logits" else seen[-1, -1] for logits, seen in runs)
        close(found[row], (after - before).norm(), 1e-3)


def test_calls_from_several_threads_take_turns():
    model = tiny_model().eval()
    edits = [None, KNOCKOUT, al.Ablate("span", "mlp_out")]

    def call(n):
        if n % 4 == 3:
            with al.intervene(model, BATCH, KNOCKOUT):
                return al.read(model, BATCH, ANSWER)
        return al.read(model, BATCH, ANSWER, edit=edits[n % 4])

    before = model(BATCH.tokens)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(call, range(40)))
    for n, values in enumerate(found):
        close(values, call(n % 4))
    assert torch.equal(model(BATCH.tokens), before)


def first_weight(model):
    return next(weight for weight in model.blocks[0].parameters() if weight.ndim > 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: first_weight(model).data[1].mul_(-3),
        lambda model: first_weight(model).detach().mul_(2),
        lambda model: first_weight(model).data.copy_(first_weight(model).data.flip(0)),
        lambda model: first_weight(model).data.copy_(first_weight(model).data.roll(2, -1)),
        lambda model: model.to(torch.bfloat16),
    ],
)
def test_reuse_drops_what_other_weights_computed(change):
    model = tiny_model()
    with al.reuse(model):
        al.remember(model, BATCH)
        before = al.read(model, BATCH, ANSWER)
        change(model)
        found = al.read(model, BATCH, ANSWER)
    assert torch.equal(found, al.read(model, BATCH, ANSWER))
    assert not torch.equal(found, before)


def test_running_out_of_memory_in_a_backward_pass_counts_no_gradient_twice(model, route):
    def gradients(failures):
        def fail(_):
            if failures:
                raise failures.pop()

        def scale(x, where):
            if where.layer == 0:
                (x := x * factors[0]).register_hook(fail)
                return x
            return x * factors[where.layer]

        factors = [torch.ones((), requires_grad=True) for _ in range(3)]
        factors[2].grad = torch.tensor(7.0)
        edit = al.Transform("span", lambda x, w: scale(x, w) if torch.is_grad_enabled() else x)
        al.backward(model, BATCH, edit, ANSWER, lambda values, _: values.sum())
        assert not failures
        return torch.stack([factor.grad for factor in factors])

    close(gradients([torch.OutOfMemoryError("out of memory")]), gradients([]), 1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: x - x.mean(0),
        lambda x, _: x.flip(0).roll(1, 0),
        lambda x, _: x / x.norm(),
        lambda x, _: x / len(x),
        lambda x, _: (x - x.mean(0)) / x.std(0, correction=0),
        lambda x, _: x.flip(0),
        lambda x, _: x / x.norm(dim=-1).min(),
        lambda x, _: x.sub_(x.mean(0)),
        lambda x, where: x.cumsum(0) if where.layer == 2 else 2 * x,
    ],
)
@pytest.mark.parametrize("rows", [slice(None), [0]])
def test_a_transform_that_mixes_tokens_is_refused(model, route, function, rows):
    with pytest.raises(al.AnchorlensError, match="mixes tokens"):
        al.read(model, BATCH[rows], ANSWER, edit=al.Transform("span.last", function, "resid_pre"))


def test_a_transform_may_draw_noise_or_work_in_place_on_some_heads(model):
    noise = al.Transform("span", lambda x, _: x + torch.randn_like(x))
    assert al.read(model, BATCH, ANSWER, edit=noise).isfinite().all()
    edits = (
        al.Transform("span", lambda x, _: x.zero_(), "z", heads=1),
        al.Ablate("span", "z", heads=1),
    )
    close(*(al.read(model, BATCH, ANSWER, edit=edit) for edit in edits))


@pytest.mark.parametrize(
    ("function", "at"),
    [
        (lambda logits, _: logits[:, 0, 5], "all.last"),
        (lambda logits, _: logits.log_softmax(-1).amax(-1).sum(-1), "answer"),
        (lambda logits, _: logits[:, 1].argmax(-1) == 7, "answer"),
        (lambda logits, _: logits.argmax(-1)[:, 1], "answer"),
        (lambda logits, _: logits[:, -1, 5], "all"),
        (lambda logits, _: logits[:, -1, 5].nan_to_num(), "all"),
        (lambda logits, _: torch.tensor(logits[:, -1].numpy().argmax(-1)), "all"),
        (
            lambda logits, _: torch.tensor([r[-1, 5].item() > r[-1, 9].item() for r in logits]),
            "all",
        ),
    ],
)
def test_a_metric_that_reads_logits_it_did_not_ask_for_is_refused(model, route, function, at):
    with pytest.raises(al.AnchorlensError, match="reads logits outside"):
        al.sweep(model, BATCH, KNOCKOUT, al.Metric(function, at))


def test_a_metric_may_mask_the_logits_that_it_did_not_ask_for(model, route):
    def masked(logits, batch):
        return (logits.amax(-1) * batch.mask("all.last")).sum(-1)

    def chosen(logits, batch):
        return logits.gather(2, logits.argmax(-1, keepdim=True))[batch.mask("all.last")][:, 0]

    def validated(logits, batch):
        return torch.distributions.Categorical(logits=logits).entropy()[batch.mask("all.last")]

    assert (al.read(model, BATCH, validated) > 0).all()
    best = torch.stack([oracle.run(model, t)[0][-1].max() for t, _ in oracle.rows_of(BATCH)])
    for function in (masked, chosen):
        close(al.read(model, BATCH, al.Metric(function, "all.last")), best)


def test_a_row_has_one_number_everywhere(model, route):
    part, seen = BATCH[2:][[2, 0]].keep("all").with_anchors(), {"where": set(), "loss": set()}
    assert part.rows.tolist() == al.splice(part, "span", BATCH[:2]).rows.tolist() == [4, 2]
    assert al.read(model, part, lambda _, batch: batch.rows).tolist() == [4, 2]
    assert part.numbered().rows.tolist() == [0, 1]
    factor = torch.ones((), requires_grad=True)
    edit = al.Transform("span", lambda x, at: seen["where"].update(at.row.tolist()) or x * factor)
    loss = lambda values, rows: seen["loss"].update(rows.tolist()) or values.sum()  # noqa: E731
    al.backward(model, part, edit, ANSWER, loss)
    assert seen == {"where": {2, 4}, "loss": {2, 4}}


def read(model, **options):
    return al.read(model, BATCH, ANSWER, **options)


TEXTS = ["Rome is old", "Lima is far"]
# fmt: off
SLIPS = [
    (lambda m: read(m, edit=KNOCKOUT, layers={1: [2]}), "integer, a range or a list"),
    (lambda m: read(m, edit=KNOCKOUT, layers=slice(2)), "a range"),
    (lambda m: read(m, edit=KNOCKOUT, layers=[True, False, True]), "list of integers"),
    (lambda m: read(m, edit=al.Knockout("span", heads=[0, 1, 1, 0])), "not a mask"),
    (lambda m: read(m, edit=al.Knockout("span", heads=(1, 1))), r"\[\(layer, head\)\]"),
    (lambda m: read(m, edit=al.Knockout("span", heads={2: [0]}), layers=1), "names layer 2"),
    (lambda m: read(m, edit=al.Knockout("span", heads={7: [0]})), "No layer 7"),
    (lambda m: read(m, edit=al.Knockout("span", heads="1.2")), "list of integers"),
    (lambda m: read(m, edit=al.Knockout(["span", "answer"])), "Join several"),
    (lambda m: read(m, edit=al.Knockout), r"Call it: Knockout\("),
    (lambda m: read(m, edit=[KNOCKOUT]), "Join edits"),
    (lambda m: read(m, edit=al.Patch("span", TEXTS)), "donor cannot be a list"),
    (lambda m: read(m, edit=al.Rescale("span", None, float("nan"))), "finite"),
    (lambda m: read(m, edit=al.Rescale("span", 0.5, "answer")), "number or a tensor"),
    (lambda m: read(m, edit=al.Transform("span", lambda x, _: x.norm(dim=-1, keepdim=True))), "shape"),
    (lambda m: read(m, edit=al.Transform("span", lambda x, _: None)), "must return a tensor"),
    (lambda m: al.Transform("span", "mlp_out"), r"function of \(x, where\)"),
    (lambda m: al.read(m, BATCH, lambda logits: logits), r"function of \(logits, batch\)"),
    (lambda m: read(m, edit=al.Knockout("span", heads=pd.DataFrame([[1, 2]]))), "cannot be a table"),
    (lambda m: qa.answer(m, pd.DataFrame({"question": ["Why?"], "Passage": ["So."]})), "qa.load"),
    (lambda m: al.run_study(m, "atlas", dtype="bfloat16"), "has dtype float32"),
    (lambda m: al.Knockout("span", renormalize="false"), "True or False"),
    (lambda m: al.Ablate("span", reference=BATCH), "Add mode="),
    (lambda m: al.Ablate("span", scale=0.1), "Add mode="),
    (lambda m: al.Ablate("span", mode="noise", seed=0.5), "seed must be an integer"),
    (lambda m: al.Anchor("span") and al.Anchor("answer"), r"with \|, & and ~"),
    (lambda m: al.Anchor("span", "answer"), "one name"),
    (lambda m: al.read(m, BATCH, al.LogProb), r"Call it: LogProb\("),
    (lambda m: al.read(m, BATCH, al.LogitDiff(5.5, 9)), "LogitDiff"),
    (lambda m: al.read(m, BATCH, al.LogitDiff(True, False)), "must be an integer"),
    (lambda m: al.read(m, BATCH, al.LogitDiff(set(range(5)), 9)), "no order"),
    (lambda m: al.sweep(m, BATCH, KNOCKOUT, ANSWER, under_layers=[0]), "there is no under"),
    (lambda m: al.sweep(m, BATCH, al.Patch("span", BATCH), ANSWER, normalize="no"), "Choose from"),
    (lambda m: al.sweep(m, BATCH, KNOCKOUT, ANSWER, al.Schedule("x", lambda k, n: None)), "step"),
    (lambda m: al.sweep(m, BATCH, KNOCKOUT, ANSWER, []), "schedule must be"),
    (lambda m: al.window(True), "must be an integer"),
    (lambda m: al.generate(m, BATCH, stop=[2]), "stop takes text"),
    (lambda m: al.generate(m, BATCH, max_new_tokens=2.5), "must be an integer"),
    (lambda m: al.options(progress="no").__enter__(), "True or False"),
    (lambda m: al.options(cpu_tuning="off").__enter__(), "True or False"),
    (lambda m: al.edge_saliency(m, BATCH, "span", "answer", ANSWER, None), "dict from names"),
    (lambda m: al.backward(m, BATCH, al.Rescale("span", None, 1), ANSWER, lambda v, _: v), "one number"),
    (lambda m: oracle.random_probes(m)(torch.zeros(3, 1, 32)), "end in"),
    (lambda m: al.encode_text(m, pd.DataFrame({"text": TEXTS})), "one of its columns"),
    (lambda m: al.encode_text(m, {"text": TEXTS}), "one of its columns"),
    (lambda m: al.encode_text(m, set(TEXTS)), "no order"),
    (lambda m: al.encode_text(m, [{"role": "user", "content": "Hi"}]), "A chat is a list"),
    (lambda m: al.encode_text(m, [[5, 6]]), "neither text nor a chat"),
    (lambda m: al.encode_text(m, TEXTS, {"city": {"Rome": 0, "Lima": 1}}), "not a dict"),
    (lambda m: al.encode_text(m, TEXTS, {"all": "is"}), "any text but 'all'"),
    (lambda m: al.encode_text(m, TEXTS, template_arguments={"x": 1}), "are for chats"),
    (lambda m: al.encode(m, pd.DataFrame({"text": TEXTS})), "no column 'question'"),
    (lambda m: al.encode(m, [al.Example("Two less two?", 0)]), "must be text"),
    (lambda m: al.encode(m, [al.Example("Why?", answer_tokens=[5])]), "needs answer too"),
    (lambda m: al.encode(m, [EXAMPLE], template="{context} {question}"), "has no context"),
    (lambda m: al.encode(m, [EXAMPLE], template=qa.choose_prompt(m)), r"give \.template"),
    (lambda m: al.encode(m, [EXAMPLE], prepend_bos="no"), "True or False"),
    (lambda m: al.Template("{question}", shots=("Hi", "Yo")), "pairs"),
    (lambda m: al.Template("{question}", "Be brief."), "chat must be True or False"),
    (lambda m: al.Template("Q: {question} A: {answer}"), "leave {answer} out"),
    (lambda m: al.Batch.from_rows([[5, 6]], {"a": [[False, True]]}), "list of integers"),
    (lambda m: al.Batch.from_rows([[5.7, 6]], {}), "list of integers"),
    (lambda m: al.Batch.from_rows([5, 6], {}), "single row in a list"),
    (lambda m: BATCH["span"], "batch.keep"),
    (lambda m: qa.abstains(m, "Why?", qa.choose_prompt(m)), "put it in a list"),
    (lambda m: qa.answer(m, qa.load("atlas", limit=1), "chat"), "choose_prompt"),
]
# fmt: on


@pytest.mark.parametrize(("call", "message"), SLIPS)
def test_an_argument_that_would_be_misread_is_refused(model, call, message):
    with pytest.raises(al.AnchorlensError, match=message):
        call(model)


def test_a_column_of_texts_gives_its_rows(model):
    column = pd.DataFrame({"text": TEXTS}, index=[7, 3])["text"]
    cities = pd.Series(["Rome", "Lima"], index=[7, 3])
    expected = al.encode_text(model, TEXTS, {"city": ["Rome", "Lima"]})
    assert al.encode_text(model, column, {"city": cities}).to_rows() == expected.to_rows()


def test_a_figure_can_be_shown_in_a_kernel_with_only_our_own_requirements():
    """Plotly needs nbformat to show a figure, and neither it nor ipykernel installs that."""
    assert any(
        line.startswith("nbformat") and "extra" not in line for line in requires("anchorlens")
    )
    code = "import plotly.io._renderers as r; assert r.nbformat"
    subprocess.run([sys.executable, "-c", code], check=True)
