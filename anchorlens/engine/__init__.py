"""Runs only the layers and tokens that matter, on the model's own blocks.

1. Rows become a tree in which a shared prefix appears once (`tree`).
2. Each step of a sweep is a branch off that tree. It holds only the tokens from the first that the
   edit touches to the last that is read, and it starts at the first edited layer (`forest`).
3. Tokens are packed into tiles with no padding. Each tile attends to just the keys that its tokens
   descend from (`tiles`).
4. Layers run one at a time, for the tree and then for all branches together, and stop at the last
   one that is read. Only the logits that are read are computed (`lanes`, `fast`).

A model's ordinary forward pass (`plain`) gives the same numbers. It is the route for a model that
fails a comparison of the two, or that carries hooks of the user's own (`routes`).
"""

from anchorlens.engine.cpu import fast_products
from anchorlens.engine.generation import Generation, generate
from anchorlens.engine.hooks import edit_hooks, intervene
from anchorlens.engine.job import Job, Step
from anchorlens.engine.memory import reuse
from anchorlens.engine.remembering import remember
from anchorlens.engine.routes import Route, route
from anchorlens.engine.running import backward, bind, make_job, read, run
from anchorlens.engine.settings import options

__all__ = [
    "Generation",
    "Job",
    "Route",
    "Step",
    "backward",
    "bind",
    "edit_hooks",
    "fast_products",
    "generate",
    "intervene",
    "make_job",
    "options",
    "read",
    "remember",
    "reuse",
    "route",
    "run",
]
