"""Rows as a tree of tokens, in which a shared prefix appears once."""

from collections.abc import Sequence
from itertools import pairwise
from os.path import commonprefix

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchorlens.tokens.batch import Batch, ragged


class PrefixTree:
    """A trie of token ids. Nodes are numbered so that each comes after its ancestors.

    Args:
        rows: The token ids of each row.
        edited_from: For each row, the position of its first edited token. Equal tokens may have
            different activations from there on, so the row shares no more nodes.

    Attributes:
        nodes: From `(parent, token)` to the node. The parent of a first token is -1.
        paths: `[row, pos]`: the node at each position, and -1 past the end of a row.
        row: For each node, the first row that passes through it.
        position: For each node, its position.
    """

    def __init__(self, rows: Sequence[list[int]], edited_from: Sequence[int] | None = None) -> None:
        nodes: dict[tuple[int, int], int] = {}
        places: list[tuple[int, int]] = []
        paths = []
        for row, tokens in enumerate(rows):
            path, node = [], -1
            shared = edited_from[row] if edited_from else len(tokens)
            for position, token in enumerate(tokens):
                # `~row` is negative, so it equals no token and nothing in another row.
                node = nodes.setdefault((node, token if position < shared else ~row), len(nodes))
                if node == len(places):
                    places.append((row, position))
                path.append(node)
            paths.append(torch.tensor(path, dtype=torch.long))
        self.nodes, self.paths = nodes, pad_sequence(paths, batch_first=True, padding_value=-1)
        self.row, self.position = torch.tensor(places, dtype=torch.long).reshape(-1, 2).T

    def __len__(self) -> int:
        return len(self.nodes)

    def find_in(self, nodes: dict[tuple[int, int], int]) -> Int[Tensor, " node"]:
        """For each node, the one with the same prefix among another tree's, or -2 if none."""
        found = {-1: -1}
        for (parent, token), node in self.nodes.items():
            found[node] = nodes.get((found[parent], token), -2)
        return torch.tensor(list(found.values())[1:], dtype=torch.long)


def sort_by_prefix(batch: Batch) -> tuple[Int[Tensor, " row"], Int[Tensor, " row"]]:
    """An order that puts shared prefixes side by side, and how many nodes each row then adds."""
    rows = ragged(batch.tokens, batch.real)
    order = sorted(range(len(rows)), key=rows.__getitem__)
    shared = [len(commonprefix([rows[a], rows[b]])) for a, b in pairwise(order)]  # type: ignore[list-item]
    added = batch.lengths.clone()
    added[order[1:]] -= torch.tensor(shared, dtype=torch.long)
    return torch.tensor(order), added
