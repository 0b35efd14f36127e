"""Fitting one probe per layer, with the L2 strength chosen by cross-validation."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from anchorlens import stats
from anchorlens.errors import AnchorlensError
from anchorlens.probes.folds import FOLDS
from anchorlens.probes.stored import Stored, stacked_logits
from anchorlens.probes.training import ProbeTrainer, Strength
from anchorlens.readouts import Probes
from anchorlens.tokens.anchors import Anchor

LAST_ANSWER_TOKEN = Anchor("exact_answer").last
TOLERANCE = 1e-4  # scikit-learn's default


@dataclass(frozen=True)
class CrossFit:
    """The result of `cross_fit`: the probes, and also those of each cross-validation fold.

    Attributes:
        probes: The probes fitted on all the training rows.
        l2: The L2 strength at each layer.
        auroc: The AUROC at each layer, from the training rows' out-of-fold scores.
        fold: The fold that held each example out, or -1 for an example not trained on.
        fold_weight: The weights of the probes fitted without each fold.
        fold_bias: Their biases.

    Example:
        >>> labels = torch.arange(60) % 2 == 0
        >>> activations = torch.randn(60, 3, 8)
        >>> activations[labels, 1] += 3  # Only layer 1 tells the classes apart.
        >>> fit = al.probes.cross_fit(activations, labels)
        >>> fit.best_layer, fit.predict(activations).shape
        (1, torch.Size([60, 3]))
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
        """Score each example with a probe that was not trained on it.

        Args:
            activations: Of the examples given to `cross_fit`, perhaps under an edit. For other
                examples, use `probes`.

        Returns:
            The logits `[example, layer]`.

        Raises:
            AnchorlensError: If the shape is not that of the activations given to `cross_fit`.
        """
        if activations.shape[0] != len(self.fold):
            raise AnchorlensError(
                f"Expected the {len(self.fold)} examples given to cross_fit, "
                f"not {activations.shape[0]}. For other examples, use `.probes`."
            )
        # The probe of all training rows goes last, where a fold of -1 finds it.
        weight = torch.cat([self.fold_weight, self.probes.weight[None]])
        bias = torch.cat([self.fold_bias, self.probes.bias[None]])
        return stacked_logits(activations, weight, bias)[self.fold, torch.arange(len(self.fold))]

    def predict(self, activations: Stored) -> Float[Tensor, "example layer"]:
        """Returns the `logits` of `activations` as probabilities."""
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
        site: The site where the activations were read. As a readout, the probes read there.
        anchor: The tokens where the activations were read.
        groups: A label for each example, such as its subject. A fold never divides a group.
        rows: A boolean mask or the indices of the examples to train on. No other label is read.
        l2: The L2 strength, which is `1 / C` in scikit-learn. Give one number, a tensor with one
            for each layer, or a list to choose from by cross-validated log loss. The default
            list is d/64, d/16, ... 16d.
        folds: The number of folds in that cross-validation.
        seed: Assigns the groups to folds.
        tolerance: The fit stops when no entry of the mean loss's gradient is larger. This is
            scikit-learn's `tol`.
        device: Where to compute. By default, where the activations are, or as `options` says.

    Returns:
        One probe for each layer. Call it on activations to get probabilities, or pass it to
        `sweep` as the readout.

    Raises:
        AnchorlensError: If a class has too few examples, the shapes do not match, or an activation
            is not finite.

    Example:
        >>> labels = torch.arange(60) % 2 == 0
        >>> activations = torch.randn(60, 3, 8) + 3 * labels[:, None, None]
        >>> probes = al.fit_probes(activations, labels, rows=range(40))
        >>> torch.equal(probes(activations[40:])[:, 0] > 0.5, labels[40:])
        True
    """
    trainer = ProbeTrainer(activations, labels, groups, rows, l2, folds, seed)
    weight, bias, *_ = trainer.fit(tolerance, device, cross_validate=trainer.strengths.shape[1] > 1)
    return Probes(weight[:, -1].clone(), bias[:, -1].clone(), site, anchor)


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
    """Fit as `fit_probes` does, and keep the probes of each cross-validation fold too.

    The result can therefore score a training row with a probe that has not seen it. The folds share
    the standardisation of all training rows, which uses no label.

    The arguments `activations`, `labels`, `site`, `anchor`, `groups`, `rows`, `l2`, `folds`,
    `seed`, `tolerance` and `device` are those of `fit_probes`, and so are the errors.

    Returns:
        The probes, the folds' probes, and each layer's L2 strength and cross-validated AUROC.

    Example:
        With more features than rows, a probe fits even noise. Out-of-fold scores show that it has
        learnt nothing:

        >>> noise, labels = torch.randn(200, 1, 1000), torch.arange(200) % 2 == 0
        >>> fit = al.probes.cross_fit(noise, labels)
        >>> bool(al.stats.auroc(fit.probes(noise), labels) > 0.99), bool(fit.auroc < 0.75)
        (True, True)
    """
    trainer = ProbeTrainer(activations, labels, groups, rows, l2, folds, seed)
    weight, bias, chosen_l2, logits = trainer.fit(tolerance, device, cross_validate=True)
    fold = torch.full([activations.shape[0]], -1)
    fold[trainer.rows] = trainer.fold
    auroc = torch.from_numpy(stats.auroc(logits.T, trainer.labels.T)).float()
    weight, bias = (part.transpose(0, 1).contiguous() for part in (weight, bias))
    probes = Probes(weight[-1].clone(), bias[-1].clone(), site, anchor)
    return CrossFit(probes, chosen_l2, auroc, fold, weight[:-1], bias[:-1])
