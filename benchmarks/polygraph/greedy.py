"""The estimators that read only the answer itself: its probability, and RAUQ."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from os.path import commonprefix
from typing import Any

import numpy as np
import pandas as pd
import torch
from lm_polygraph import estimators
from lm_polygraph.stat_calculators import EntropyCalculator
from torch.nn.utils.rnn import pad_sequence

from benchmarks.polygraph.answering import StudiedModel

Statistics = dict[str, Any]

# These hold the four values that RAUQ has as defaults.
ALPHAS = [tenths / 10 for tenths in range(11)]
# Enough tokens for efficient matrix products, and few enough for every layer's patterns to fit.
ROWS_IN_A_PASS = 8


def estimate(forms: Mapping[str, Any], statistics: Statistics) -> pd.DataFrame:
    """Each estimator's uncertainty about each row."""
    return pd.DataFrame({name: form(statistics) for name, form in forms.items()}, dtype=float)


def score_stored(rows: pd.DataFrame) -> pd.DataFrame:
    """The scores that need only the stored log-probabilities, which lack the end-of-text token."""
    forms = {
        "sequence probability/sum": estimators.MaximumSequenceProbability(),
        "sequence probability/mean": estimators.Perplexity(),
    }
    statistics = {"greedy_log_likelihoods": list(rows["response_log_probs"])}
    return estimate(forms, statistics).set_axis(rows.index)


def score(model: StudiedModel, rows: pd.DataFrame) -> pd.DataFrame:
    """The scores that need another pass over the answers."""
    parts = (score_statistics(model, found).set_axis(at) for at, found in _read(model, rows))
    return pd.concat(parts).sort_index()


def score_statistics(model: StudiedModel, statistics: Statistics) -> pd.DataFrame:
    """The same scores, from the statistics that `GreedyProbsCalculator` gives."""
    shape = {name: model.info["model"][name] for name in ("n_layers", "n_heads")}
    forms = {
        "sequence probability with end token/sum": estimators.MaximumSequenceProbability(),
        "sequence probability with end token/mean": estimators.Perplexity(),
    }
    for alpha in ALPHAS:
        forms[f"RAUQ/alpha {alpha}"] = estimators.RAUQ(alpha, **shape)
        forms[f"RAUQ/alpha {alpha}, entropy"] = estimators.RAUQ(alpha, use_entropy=True, **shape)
    return estimate(forms, statistics | EntropyCalculator()(statistics))


@torch.no_grad()
def _read(model: StudiedModel, rows: pd.DataFrame) -> Iterator[tuple[list[int], Statistics]]:
    """Some rows' positions and statistics at a time. The tokens that all prompts share run once."""
    prompts = model.prompts(rows)
    responses = [model.with_end(tokens) for tokens in rows["response_tokens"]]
    # Each row keeps its prompt's last token, which predicts the response.
    shared = len(commonprefix([prompt[:-1] for prompt in prompts]))
    prefix = model.module(torch.tensor([prompts[0][:shared]]), logits_to_keep=1).past_key_values
    inputs = [torch.tensor(p + r)[shared:-1] for p, r in zip(prompts, responses, strict=True)]
    order = sorted(range(len(rows)), key=lambda row: len(inputs[row]))
    for start in range(0, len(order), ROWS_IN_A_PASS):
        part, cache = order[start : start + ROWS_IN_A_PASS], deepcopy(prefix)
        cache.batch_repeat_interleave(len(part))
        # The padding comes last, so no real token attends to it.
        tokens = pad_sequence([inputs[row] for row in part], batch_first=True)
        skipped = min(len(prompts[row]) for row in part) - 1 - shared
        kept = tokens.shape[1] - skipped
        out = model.module(
            tokens, past_key_values=cache, output_attentions=True, logits_to_keep=kept
        )
        log_probs, likelihoods, attention = [], [], []
        for i, row in enumerate(part):
            first, length = len(prompts[row]) - 1 - shared, len(responses[row])
            log_probs.append(out.logits[i, first - skipped :][:length].float().log_softmax(-1))
            likelihoods.append(log_probs[-1][range(length), responses[row]].tolist())
            # In LM-Polygraph's pattern, query j is the token that predicts the response's token j.
            queries, keys = slice(first, first + length), slice(len(prompts[row]), None)
            pattern = torch.cat([layer[i, :, queries, keys] for layer in out.attentions]).float()
            attention.append(np.pad(pattern[..., : length - 1], [(0, 0), (0, 0), (0, 1)]))
        statistics = {
            "greedy_log_probs": [each.numpy() for each in log_probs],
            "greedy_log_likelihoods": likelihoods,
            "attention_all": attention,
        }
        yield part, statistics
