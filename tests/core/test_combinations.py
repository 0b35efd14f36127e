"""Features that were each right alone, and must be right together."""

import pytest
import torch

import anchorlens as al
from tests.core.oracle import close

TOKENS = torch.arange(5, 23).view(3, 6)
COLUMNS = torch.arange(6).expand(3, -1)
BATCH = al.Batch(TOKENS, {"span": COLUMNS == 2, "answer": COLUMNS == 5})
ANSWER = al.LogProb("answer")


def test_normalize_reads_a_reordered_donor_with_the_batchs_labels(model):
    labels = torch.tensor([3, 8, 30])

    def labelled(logits, batch):
        return logits[torch.arange(len(batch)), -1, labels[batch.rows]]

    curve = al.sweep(model, BATCH, al.Patch("all", BATCH[[1, 2, 0]]), labelled, normalize=True)
    close(curve.effect[:, 0], torch.ones(3), 1e-3)


@pytest.mark.parametrize("route", ["auto", "plain"])
def test_a_path_patch_is_the_same_for_any_number_of_samples(model, route):
    edit = al.PathPatch("all", BATCH[1], to="logits")
    with al.options(route=route):
        one, three = (
            al.generate(model, BATCH[0], edit=edit, n=n, temperature=0, max_new_tokens=1)
            for n in (1, 3)
        )
    close(torch.cat(list(three.logits)), torch.cat(list(one.logits) * 3))


def test_integrated_gradients_take_an_edit_of_attention_alone(model):
    work = model, BATCH, al.Knockout("span"), ANSWER
    found = al.attribute(*work, method="integrated").effect
    with al.options(route="plain"):
        close(found, al.attribute(*work, method="integrated").effect)
    assert found.abs().max() > 1e-3


def test_a_direct_share_is_no_probability(model):
    share = al.DirectShare(al.LogitDiff(5, 8), heads=[(2, 1)])
    with pytest.raises(al.AnchorlensError, match="relative change"):
        al.sweep(model, BATCH[0], al.Knockout("span"), share).relative()
