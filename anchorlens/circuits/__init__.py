"""Circuits: which heads and MLPs pass information to which.

A sender is the embedding, a head or an MLP. A receiver is a head's query, key or value, an MLP, or
the logits. The residual stream is a sum, so there is an edge from each sender to each later
receiver. An edge comes from the donor if the receiver, and nothing else, sees the sender's output
as it is in the donor's run.

- `path_patching` takes a few edges from the donor exactly, as an ordinary edit.
- `attribution` estimates that effect for every edge at once, and returns a `Circuit` (`circuit`).
- `evaluation` runs a circuit exactly, and `faithfulness` holds the result for several sizes.
- `graph` numbers the edges. `pairing` pairs tokens with the donor's, and `runs` runs both batches.
"""
