"""Hooks that keep what readouts need from one site of one layer, over several calls of its block.

Each is made with the ids of the tokens that are wanted, and is later indexed by those ids.
"""

from typing import TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.engine.packed.packing import BlockCall
from anchorlens.readouts.attention import attention_paid
from anchorlens.transfers import sent, take


class WantedSlots:
    """Numbers some slots. Layers that are read at the same tokens share one of these."""

    def __init__(self, slots: Int[Tensor, " token"], n_slots: int) -> None:
        distinct = slots.unique()
        self.count, self.index = len(distinct), torch.full((n_slots + 1,), -1)
        self.index[distinct] = torch.arange(self.count)

    def in_call(self, call: BlockCall, device: torch.device) -> tuple[Tensor, ...]:
        """The number, sequence and query of each wanted token in a call."""
        if (self, device) not in (memo := call.attention.memo):
            index = self.index[call.slot]
            found = torch.cat([index[index >= 0][None], (index >= 0).nonzero().T])
            memo[self, device] = sent(found, device).unbind()
        return memo[self, device]


class ActivationRecorder:
    """Keeps the activations of some tokens. A token's id is its slot."""

    def __init__(self, site: str, wanted: WantedSlots) -> None:
        self.site, self.wanted = site, wanted
        self.values: Tensor | None = None

    def record(self, call: BlockCall, activation: Float[Tensor, "sequence query ..."]) -> None:
        """Keep the wanted tokens of one call."""
        if self.values is None:
            self.values = activation.new_empty(self.wanted.count, *activation.shape[2:])
        index, sequence, query = self.wanted.in_call(call, activation.device)
        self.values[index] = activation[sequence, query]

    def __getitem__(self, slots: Int[Tensor, " token"]) -> Float[Tensor, "token ..."]:
        assert self.values is not None
        return take(self.values, self.wanted.index[slots])


class AttentionRecorder:
    """Keeps the attention that some tokens pay to their row's `keys`, and not the whole pattern.

    Rows that share a token may have different keys, so a token's id is `row * n_slots + slot`.
    """

    site = "pattern"

    def __init__(
        self, ids: Int[Tensor, " token"], n_slots: int, keys: Bool[Tensor, "row position"]
    ) -> None:
        self.wanted, self.n_slots, self.keys = ids.unique(), n_slots, keys
        self.values: Tensor | None = None

    def record(self, call: BlockCall, pattern: Float[Tensor, "sequence head query key"]) -> None:
        """Sum the pattern for the wanted tokens of one call."""
        if self.values is None:
            self.values = pattern.new_empty(len(self.wanted), pattern.shape[1], dtype=torch.float32)
        place_of_slot = torch.full((self.n_slots + 1,), -1)
        place_of_slot[call.slot.flatten()] = torch.arange(call.slot.numel())
        place = place_of_slot[self.wanted % self.n_slots]
        here, n_queries = place >= 0, call.slot.shape[1]
        sequence, query = place[here] // n_queries, place[here] % n_queries
        # Keys of other rows may be marked too, but the attention mask gives them no weight.
        row = self.wanted[here] // self.n_slots
        keys = self.keys[row[:, None], call.attention.key_position[sequence]]
        self.values[here] = attention_paid(pattern[sequence, :, query], keys)

    def __getitem__(self, ids: Int[Tensor, " token"]) -> Float[Tensor, "token head"]:
        assert self.values is not None
        return take(self.values, torch.searchsorted(self.wanted, ids))


Recorder: TypeAlias = ActivationRecorder | AttentionRecorder
