"""Rows as a tree of tokens, in which a shared prefix appears once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Tree:
    """Nodes are numbered so that each comes after its ancestors.

    Attributes:
        paths: For each row, the node at each position; -1 past its end.
        row: For each node, the first row that passes through it.
        position: For each node, its position.
        nodes: From `(parent, token)` to the node, with -1 as the root's parent.
    """

    paths: Int[Tensor, "row pos"]
    row: Int[Tensor, " node"]
    position: Int[Tensor, " node"]
    nodes: dict[tuple[int, int], int]

    @classmethod
    def of(cls, rows: Sequence[list[int]], edited_from: Sequence[int] | None = None) -> "Tree":
        """The tree of some rows. A row shares nothing from the position where it is edited."""
        nodes: dict[tuple[int, int], int] = {}
        facts: list[tuple[int, int]] = []
        paths = []
        for row, tokens in enumerate(rows):
            path, node = [], -1
            shared = edited_from[row] if edited_from else len(tokens)
            for position, token in enumerate(tokens):
                node = nodes.setdefault((node, token if position < shared else ~row), len(nodes))
                if node == len(facts):
                    facts.append((row, position))
                path.append(node)
            paths.append(torch.tensor(path, dtype=torch.long))
        row_, position_ = torch.tensor(facts, dtype=torch.long).reshape(-1, 2).T
        return cls(pad_sequence(paths, True, -1), row_, position_, nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def find_in(self, nodes: dict[tuple[int, int], int]) -> Int[Tensor, " node"]:
        """For each node, the one with the same prefix among another tree's, or -2 if none."""
        found = {-1: -1}
        for (parent, token), node in self.nodes.items():
            found[node] = nodes.get((found[parent], token), -2)
        return torch.tensor(list(found.values())[1:], dtype=torch.long)


def by_prefix(rows: Sequence[list[int]]) -> tuple[Int[Tensor, " row"], Int[Tensor, " row"]]:
    """An order that puts shared prefixes side by side, and how many nodes each row then adds."""
    order = sorted(range(len(rows)), key=rows.__getitem__)
    added = torch.tensor([len(row) for row in rows])
    added[order[1:]] -= torch.tensor(
        [len(commonprefix([rows[a], rows[b]])) for a, b in pairwise(order)],  # type: ignore[list-item]
        dtype=torch.long,
    )
    return torch.tensor(order), added
