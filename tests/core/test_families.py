"""Each family equals hooks written by hand under an edit, or is refused with the reason.

`python -m tests.core.test_families` prints the table of families in docs/architectures.md.
"""

import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import anchorlens as al
from anchorlens.models import adapt
from tests.core import oracle
from tests.families import WINDOW, decoder_classes, family_bridge
from tests.tiny import HOOKED

pytestmark = [pytest.mark.slow, pytest.mark.skipif(HOOKED, reason="The table is for version 4.")]
PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
ANSWER, LAYER = al.LogProb("answer"), 1
REASONS = {
    "recurrence or a convolution": "Refused: recurrent or convolution layers",
    "leaves this model's attention to transformers": "Refused: no hook inside attention",
    "by another path": "Refused: a path around attention",
    "no site 'scores'": "Refused: no hook inside attention",
    "bidirectional": "bidirectional attention",
    "not one stack": "not one stack of blocks",
}


def rows():
    """Ragged, with a shared prefix, and several times as long as any window."""
    generator = torch.Generator().manual_seed(0)
    tokens = [torch.randint(5, 200, [n * WINDOW], generator=generator).tolist() for n in (7, 5, 6)]
    tokens[1][:9] = tokens[0][:9]
    return al.Batch.from_rows(tokens, {"span": [[3, -6, -5, -3]] * 3, "answer": [[-2, -1]] * 3})


def reason(error):
    return next(short for words, short in REASONS.items() if words in str(error))


def by_hand(model, hooks_for):
    found = []
    for tokens, anchors in oracle.rows_of(rows()):
        with torch.no_grad():
            logits = oracle.run_with_hooks(model, tokens, hooks_for(anchors["span"]))[0]
        found.append(oracle.log_prob(logits, tokens, anchors["answer"]))
    return torch.stack(found)


def check(model, edit, hooks_for, untouched):
    found = al.read(model, rows(), ANSWER, edit=edit, layers=LAYER)
    expected = by_hand(model, hooks_for)
    oracle.close(found, expected, 2e-4)
    assert not torch.equal(expected, untouched), f"{edit} had no effect"


def check_site(model, site, untouched):
    def hooks(span):
        flip = lambda x: x.index_copy(1, torch.tensor(span), x[:, span].flip(-1))  # noqa: E731
        return oracle.site_hooks(model, site, LAYER, flip)

    check(model, al.Transform("span", lambda x, _: x.flip(-1), site), hooks, untouched)


def check_generation(model):
    batch = rows()
    found = al.generate(model, batch, max_new_tokens=3)
    # A lone row is not packed, and beside a hook the model's own KV cache is used.
    alone = al.generate(model, batch[:1], max_new_tokens=3)
    with model.blocks[0].register_forward_hook(lambda *_: None):
        hooked = al.generate(model, batch, max_new_tokens=3)
    oracle.close(
        torch.cat(alone.logits + hooked.logits), torch.cat(found.logits[:1] + found.logits), 2e-4
    )
    for (tokens, _), new, logits in zip(
        oracle.rows_of(batch), found.tokens, found.logits, strict=True
    ):
        with torch.no_grad():
            whole = model(torch.cat([tokens, torch.tensor([new], dtype=torch.long)], 1))
        oracle.close(logits, whole[0, tokens.shape[1] - 1 : -1].amax(-1), 2e-4)


def check_sweep_beside_a_hook(model):
    """The layers above the hook are packed, and start from what the ordinary pass gave them."""
    work = model, rows(), al.Ablate("span", "resid_pre"), ANSWER
    with model.blocks[0].register_forward_hook(lambda *_: None):
        found = al.sweep(*work)
    expected = al.sweep(*work)
    oracle.close(found.baseline, expected.baseline, 2e-4)
    oracle.close(found.intervened, expected.intervened, 2e-4)


def outcome(name):
    """The family's line of the table, after checking every claim in it."""
    try:
        model = family_bridge(name)
    except ImportError:
        return None
    try:
        route = al.route(model, int(rows().lengths.max())).name
    except al.AnchorlensError as error:
        return f"Refused: {reason(error)}", "", ""
    untouched = by_hand(model, lambda _: [])
    oracle.close(al.read(model, rows(), ANSWER), untouched, 2e-4)
    check_generation(model)
    try:
        check(model, al.Knockout("span"), lambda at: oracle.knockout_hooks(at, [LAYER]), untouched)
        edges = "Yes"
    except al.AnchorlensError as error:
        edges = reason(error)
    lacking = []
    for site in oracle.SITES:
        try:
            check_site(model, site, untouched)
            adapt(model).check_site(site)
        except al.AnchorlensError as error:
            assert re.search("has no site|in a trial of the site", str(error)), error  # noqa: PT017
            lacking.append(f"`{site}`")
    if route == "engine" and "`resid_pre`" not in lacking:
        check_sweep_beside_a_hook(model)
    return (
        route,
        edges,
        "all" if lacking == [f"`{s}`" for s in oracle.SITES] else ", ".join(lacking),
    )


def short_name(name):
    return re.sub(r"For[A-Z]\w+|LMHeadModel", "", name)


def listed():
    """The lines that the docs' table has for each family."""
    text = re.search(r"\| Families \|.*?\n\n", PAGE.read_text("utf-8"), re.DOTALL)[0]
    lines = defaultdict(list)
    for line in text.strip().split("\n")[2:]:
        names, *cells = (cell.strip() for cell in line.split("|")[1:-1])
        for name in names.split(", "):
            lines[name].append(tuple(cells))
    return dict(lines)


def table():
    groups = defaultdict(list)
    for name in decoder_classes():
        if line := outcome(name):
            groups[line].append(short_name(name))
    order = sorted(groups, key=lambda line: (line[1] != "Yes", line[1] == "", line))
    lines = [f"| {', '.join(dict.fromkeys(groups[line]))} | {' | '.join(line)} |" for line in order]
    header = "| Families | Route | Attention edges, and the study | Sites refused at some layers |"
    return "\n".join([header, "|---|---|---|---|", *lines])


@pytest.mark.parametrize("name", [] if HOOKED else decoder_classes())
def test_a_family_is_right_or_refused_as_the_docs_say(name):
    """A later TransformerLens may add families. Those that the docs list must not have changed."""
    if (line := outcome(name)) is None:
        # The docs may list such a class's family for the sake of its text-only class.
        assert name.endswith("ForConditionalGeneration") or short_name(name) not in listed()
        pytest.skip("It loads only with torchvision or timm.")
    assert line in listed().get(short_name(name), [line])
    assert line[0] in ("engine", "plain") or line[0].startswith("Refused: ")


def test_every_family_in_the_docs_is_tested():
    assert len(listed()) > 50
    assert listed().keys() <= set(map(short_name, decoder_classes()))


if __name__ == "__main__":
    print(table())
