"""Fitting one probe per layer, with the L2 strength chosen by cross-validation."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from anchorlens import stats
from anchorlens.errors import AnchorlensError
from anchorlens.probes.chunks import Stored, project
from anchorlens.probes.folds import FOLDS
from anchorlens.probes.task import Strength, Task
from anchorlens.readouts import Probes
from anchorlens.tokens.anchors import Anchor

LAST_ANSWER_TOKEN = Anchor("exact_answer").last
TOLERANCE = 1e-4


@dataclass(frozen=True)
class CrossFit:
    """Probes, with the probes of each cross-validation fold.

    Attributes:
        probes: Fitted on all the training rows.
        l2: The strength at each layer.
        auroc: Of the training rows' out-of-fold scores.
        fold: The fold that held each example out; -1 for an example not trained on.
        fold_weight: With `fold_bias`, the probes fitted without each fold.
    """

    probes: Probes
    l2: Float[Tensor, " layer"]
    auroc: Float[Tensor, " layer"]
    fold: Int[Tensor, " example"]
    fold_weight: Float[Tensor, "fold layer d"]
    fold_bias: Float[Tensor, "fold layer"]

    @property
    def best_layer(self) -> int:
        """The layer with the highest cross-validated AUROC."""
        return int(self.auroc.nan_to_num(-1).argmax())

    def logits(self, activations: Stored) -> Float[Tensor, "example layer"]:
        """Each example's logit from a probe that was not trained on it.

        `activations` has the examples given to `cross_fit`, perhaps under an edit. For other
        examples, use `probes`.
        """
        if activations.shape[0] != len(self.fold):
            raise AnchorlensError(
                f"Expected the {len(self.fold)} examples given to cross_fit, "
                f"not {activations.shape[0]}. For other examples, use `.probes`."
            )
        # The probe of all training rows goes last, where a fold of -1 finds it.
        weight = torch.cat([self.fold_weight, self.probes.weight[None]])
        bias = torch.cat([self.fold_bias, self.probes.bias[None]])
        return project(activations, weight, bias)[self.fold, torch.arange(len(self.fold))]

    def predict(self, activations: Stored) -> Float[Tensor, "example layer"]:
        """`logits` as probabilities."""
        return self.logits(activations).sigmoid()


def fit_probes(
    activations: Stored,
    labels: ArrayLike,
    *,
    site: str = "mlp_out",
    anchor: Anchor | str = LAST_ANSWER_TOKEN,
    groups: ArrayLike | None = None,
    rows: ArrayLike | None = None,
    l2: Strength = None,
    folds: int = FOLDS,
    seed: int = 0,
    tolerance: float = TOLERANCE,
    device: torch.device | str | None = None,
) -> Probes:
    """Fit a logistic regression on standardised activations at every layer.

    The standardisation is folded into the weights, so the probes read raw activations.

    Args:
        activations: `[example, layer, d]`. Anything with `.shape` and `[rows, layer_slice]`
            indexing serves, and is read a few layers at a time.
        labels: Booleans `[example]` or `[example, layer]`. With the second shape, a layer with too
            few of one class gets a probe of NaNs. Rows are paired by position, not by index.
        site: With `anchor`, where the activations were read.
        groups: A label for each example, such as its subject. A fold never divides a group.
        rows: A boolean mask or the indices of the examples to train on. No other label is read.
        l2: The strength, `1 / C` in scikit-learn: one number, a tensor with one for each layer, or
            a list to choose from by cross-validated log loss. By default d/64, d/16, ... 16d.
        folds: How many folds that choice uses.
        seed: Deals the groups into folds.
        tolerance: On the largest entry of the mean loss's gradient, as scikit-learn's `tol`.
        device: Where to compute; by default where the activations are.

    Raises:
        AnchorlensError: For too few examples of a class, or values that are not finite.
    """
    task = Task.of(activations, labels, groups, rows, l2, folds, seed)
    fitted = task.fit(task.l2.shape[1] > 1, tolerance, device)
    return Probes(fitted.weight[:, -1].clone(), fitted.bias[:, -1].clone(), site, anchor)


def cross_fit(
    activations: Stored,
    labels: ArrayLike,
    *,
    site: str = "mlp_out",
    anchor: Anchor | str = LAST_ANSWER_TOKEN,
    groups: ArrayLike | None = None,
    rows: ArrayLike | None = None,
    l2: Strength = None,
    folds: int = FOLDS,
    seed: int = 0,
    tolerance: float = TOLERANCE,
    device: torch.device | str | None = None,
) -> CrossFit:
    """`fit_probes`, keeping each fold's probes to score the training rows without having seen them.

    The folds share the standardisation of all training rows, which uses no label.
    """
    task = Task.of(activations, labels, groups, rows, l2, folds, seed)
    weight, bias, chosen, logits = task.fit(True, tolerance, device)
    fold = torch.full([activations.shape[0]], -1)
    fold[task.rows] = task.fold
    auroc = torch.from_numpy(stats.auroc(logits.T, task.labels.T)).float()
    weight, bias = (part.transpose(0, 1).contiguous() for part in (weight, bias))
    probes = Probes(weight[-1].clone(), bias[-1].clone(), site, anchor)
    return CrossFit(probes, chosen, auroc, fold, weight[:-1], bias[:-1])
