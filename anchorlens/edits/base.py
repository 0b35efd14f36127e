"""The base class of edits."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from anchorlens.edits.hooks import edit_hooks
from anchorlens.engine.changes import Change, Context, Layers
from anchorlens.models import Hook, Model
from anchorlens.tokens.batch import Batch


class Edit(ABC):
    """Something done to the model's activations. `a + b` is an edit that does both.

    For an edit of your own, subclass this and define `changes`. The easiest way is to build on an
    edit that exists.

    Example:
        >>> class Negate(al.Edit):
        ...     def changes(self, context):
        ...         return al.Transform("subject", lambda x, where: -x).changes(context)
        >>> (Negate() + al.Knockout("relation")).label
        'Negate + Knockout of relation'
        >>> al.sweep(model, batch, Negate(), al.LogProb("answer")).effect.shape
        torch.Size([3, 12])
    """

    @abstractmethod
    def changes(self, context: Context) -> list[Change]:
        """Check the edit against the model and batch of `context`, and return what it does."""

    @property
    def label(self) -> str:
        """The edit's name in figures."""
        return type(self).__name__

    def hooks(self, model: Model, batch: Batch, layers: Layers = None) -> list[Hook]:
        """Turn the edit into ordinary TransformerLens hooks.

        Args:
            model: The model.
            batch: The batch whose tokens will be run.
            layers: Where the edit applies; by default at every layer.

        Returns:
            A list to pass as `fwd_hooks`.

        Example:
            >>> [name for name, _ in al.Knockout("subject").hooks(model, batch, layers=3)]
            ['blocks.3.attn.hook_attn_scores']
        """
        return edit_hooks(model, batch, self, layers)

    def __add__(self, other: "Edit") -> "Edit":
        return _EditSum(self, other) if isinstance(other, Edit) else NotImplemented


@dataclass(frozen=True)
class _EditSum(Edit):
    first: Edit
    second: Edit

    def changes(self, context: Context) -> list[Change]:
        return self.first.changes(context) + self.second.changes(context)

    @property
    def label(self) -> str:
        return f"{self.first.label} + {self.second.label}"
