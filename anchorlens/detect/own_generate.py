"""Reads a detector's probes while the user's transformers model runs its own `generate`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchorlens import Batch, Generation, Route
from anchorlens.detect.familiarity import Familiarity
from anchorlens.detect.one_pass import Recorder
from anchorlens.engine.generation.projection import Projector
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter, adapt
from anchorlens.models.held import first_output, held_model, site_modules
from anchorlens.tokens.tokenizing import decode

# transformers shares no prefix between rows, so it gets fewer at a time than the engine does.
ROWS = 32
_ROUTE = Route("plain", "the model's own generate was called")
_ONE_TOKEN = (
    "`generate` must run this model with its KV cache, pass `stopping_criteria` on, and add one "
    "token to each row in a step. Beam search and assisted decoding do not."
)


class OwnGenerate(Recorder):
    """A `Recorder` that has `function` write the responses. It is called as `model.generate` is."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        familiarity: Familiarity | None,
        function: Callable[..., Any],
    ) -> None:
        super().__init__(weights, familiarity)
        self.function = function

    def _generate(self, model: Any, prompts: Batch, **options: Any) -> Generation:
        adapter, rows = adapt(model), prompts.to_rows()[0]
        done = []
        for start in range(0, len(rows), ROWS):
            steps = _Steps(adapter, rows[start : start + ROWS], options["stop"])
            steps.run(self.function, Projector(self.projection), options["max_new_tokens"])
            done += steps.results()
        tokens, scores, finished, projected = map(list, zip(*done, strict=True))
        text = [decode(adapter.model.tokenizer, row) for row in tokens]
        logits, log_probs = ([row[:, at] for row in scores] for at in range(2))
        return Generation(tokens, text, logits, log_probs, finished, _ROUTE, prompts, projected)


class _Steps:
    """Follows one call of `generate`, as its stopping criterion and with hooks on the model."""

    def __init__(
        self, model: Adapter, prompts: list[list[int]], stop: Callable[[str], bool]
    ) -> None:
        self.model, self.prompts, self.stop = model, prompts, stop
        self.tokenizer = model.model.tokenizer
        # A row that `generate` ends for a reason of its own goes on with padding.
        padding = held_model(model).generation_config.pad_token_id
        self.end_tokens = model.end_tokens() | {self.tokenizer.pad_token_id, padding}
        self.tokens: list[list[int]] = [[] for _ in prompts]
        self.finished = [False] * len(prompts)
        self.projected: list[Float[Tensor, "row pos term"]] = []
        self.scores: list[Float[Tensor, "row 2"]] = []

    def run(self, function: Callable[..., Any], projector: Projector, max_new_tokens: int) -> None:
        def after_module(layer: int, _: Any, __: Any, output: Any) -> None:
            projector.add(layer, first_output(output))

        def after_pass(_: Any, __: Any, output: Any) -> None:
            self.logits = output.logits[:, -1].float()
            self.projected.append(projector.take().unflatten(0, (len(self.logits), -1)))

        rows = [torch.tensor(prompt, device=self.model.device) for prompt in self.prompts]
        pad = partial(pad_sequence, batch_first=True, padding_side="left")
        with self.model.exclusive(), ExitStack() as hooks:
            for layer, module in enumerate(site_modules(self.model, projector.site)):
                hooks.enter_context(module.register_forward_hook(partial(after_module, layer)))
            hooks.enter_context(held_model(self.model).register_forward_hook(after_pass))
            function(
                input_ids=pad(rows),
                attention_mask=pad([torch.ones_like(row) for row in rows]),
                max_new_tokens=max_new_tokens,
                stopping_criteria=[self],
            )
        if not self.scores:
            raise AnchorlensError(_ONE_TOKEN)

    def __call__(self, ids: Int[Tensor, "row pos"], *_: Any, **__: Any) -> Bool[Tensor, " row"]:
        """Take the tokens that were just chosen, and say which rows have ended."""
        n_run = max(map(len, self.prompts)) + len(self.scores)
        recorded = sum(part.shape[1] for part in self.projected)
        if ids.shape != (len(self.prompts), n_run + 1) or recorded != n_run:
            raise AnchorlensError(_ONE_TOKEN)
        logit = self.logits.gather(1, ids[:, -1:].to(self.logits.device))
        self.scores.append(torch.cat([logit, logit - self.logits.logsumexp(1, True)], 1).cpu())
        for at, token in enumerate(ids[:, -1].tolist()):
            if self.finished[at] or token in self.end_tokens:
                self.finished[at] = True
            else:
                self.tokens[at].append(token)
                self.finished[at] = self.stop(decode(self.tokenizer, self.tokens[at]))
        return torch.tensor(self.finished, device=ids.device)

    def results(self) -> list[tuple[list[int], Tensor, bool, Tensor]]:
        """Each row's new tokens, their scores, whether it ended, and its tokens' projections."""
        scores, projected = torch.stack(self.scores, 1), torch.cat(self.projected, 1)
        width, results = max(map(len, self.prompts)), []
        for at, (prompt, new) in enumerate(zip(self.prompts, self.tokens, strict=True)):
            own = projected[at, width - len(prompt) : width + len(new)]
            results.append((new, scores[at, : len(new)], self.finished[at], own))
        return results
