"""Turns a circuit's edges into the nodes and links of its figure."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from jaxtyping import Bool
from torch import Tensor

from anchorlens.circuits.graph import Graph
from anchorlens.models.adapters.sites import KV_SITES

_KINDS = {"q": "query", "k": "key", "v": "value"}


def placed_edges(
    table: pd.DataFrame, graph: Graph, columns: Sequence[str], sees: Bool[Tensor, "anchor anchor"]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The nodes and links for `draw_graph`. A node is a component at one anchor.

    An edge to a key or value is at the tokens that are attended to. Its link goes on to the heads
    that use it, at the anchor where each sends the most.
    """
    # The heads of a layer share a level, and its MLP has the next.
    level = {graph.senders[0]: 0, graph.receivers[-1]: 2 * graph.layer + 3}
    for layer in range(graph.layer + 1):
        level |= dict.fromkeys(graph.senders[graph.heads(layer)], 2 * layer + 1)
        level[f"m{layer}"] = 2 * layer + 2
    edges = table.assign(column=[columns.index(a) for a in table.get("anchor", [""] * len(table))])
    sent = edges["score"].abs().groupby([edges["sender"], edges["column"]]).sum().to_dict()
    sending = {name for name, _ in sent}

    links: list[dict[str, Any]] = []
    for edge in edges.to_dict("records"):
        site = edge["receiver"].partition("<")[2].rstrip(">")
        fed = graph.feeds[graph.receivers.index(edge["receiver"])].nonzero()[:, 0].tolist()
        names = [graph.senders[index] for index in fed] or [edge["receiver"]]
        for name in [name for name in names if name in sending] or names[:1]:
            reach = sees[:, edge["column"]].nonzero()[:, 0].tolist() if site in KV_SITES else []
            column = max([edge["column"], *reach], key=lambda other: sent.get((name, other), 0))
            ends = {"source": (edge["sender"], edge["column"]), "target": (name, column)}
            label = f"{edge['sender']} → {edge['receiver']}"
            label += f" at {edge['anchor']}" if "anchor" in edge else ""
            links.append(
                ends | {"kind": _KINDS.get(site, "other"), "score": edge["score"], "label": label}
            )

    places = sorted({link[end] for link in links for end in ("source", "target")})
    # Columns go in the order of their tokens: an earlier anchor attends to fewer others.
    order = sees.sum(1) - sees.sum(0)
    places.sort(key=lambda place: (int(order[place[1]]), place[1]))
    nodes = pd.DataFrame(
        [(place, place[0], level[place[0]], columns[place[1]]) for place in places],
        columns=["id", "name", "level", "column"],
    )
    return nodes, pd.DataFrame(links)
