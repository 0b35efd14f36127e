"""The base class of edits."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace

from anchorlens.arguments import check_layers, integers
from anchorlens.edits.hooks import edit_hooks
from anchorlens.engine.changes import Change, Context, Layers
from anchorlens.errors import AnchorlensError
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

    @property
    def parts(self) -> tuple["Edit", ...]:
        """The edits that this one was made from with `+` and `at`, or else the edit itself."""
        return (self,)

    def at(self, layers: int | Iterable[int]) -> "Edit":
        """Hold the edit to some layers, so that `a.at(3) + b.at(7)` is one edit.

        In a sweep, each step applies it at those of the step's layers that it is held to. A step
        at which nothing applies gives NaN. To keep an edit on at every step, pass it as `under=`.

        Args:
            layers: One layer or several. Negative ones count from the end.

        Returns:
            An edit that does nothing at other layers.

        Raises:
            AnchorlensError: When it is applied, if `layers=` or a later `at` leaves out any of
                these layers.

        Example:
            >>> edit = al.Ablate("subject", "mlp_out").at(0) + al.Knockout("subject").at([9, 10])
            >>> [name.split(".")[1] for name, _ in edit.hooks(model, batch)]
            ['0', '9', '10']
        """
        if not (given := integers(layers, "layers")):
            raise AnchorlensError("No layers were given, so nothing would happen.")
        return _EditAt(self, tuple(given))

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

    @property
    def parts(self) -> tuple[Edit, ...]:
        return self.first.parts + self.second.parts


@dataclass(frozen=True)
class _EditAt(Edit):
    edit: Edit
    layers: tuple[int, ...]

    def changes(self, context: Context) -> list[Change]:
        layers = check_layers(self.layers, context.model.n_layers)
        if outside := [layer for layer in layers if layer not in context.layers]:
            raise AnchorlensError(
                f"{self.edit.label} is held to layer {outside[0]}, but applies only at layers "
                f"{list(context.layers)}. Leave layers= out, and give each edit its own .at()."
            )
        return self.edit.changes(replace(context, layers=layers))

    @property
    def label(self) -> str:
        label = f"({self.edit.label})" if len(self.parts) > 1 else self.edit.label
        first, last = self.layers[0], self.layers[-1]
        if len(self.layers) == 1:
            return f"{label} in layer {first}"
        if self.layers == tuple(range(first, last + 1)):
            return f"{label} in layers {first} to {last}"
        return f"{label} in layers {', '.join(map(str, self.layers))}"

    @property
    def parts(self) -> tuple[Edit, ...]:
        return self.edit.parts
