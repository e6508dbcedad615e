"""Losses and distances as layers, each holding the options of its function."""

from typing import Any, Literal

from ..tensors.spellings import layer_spelled
from ..tensors.tensor import Tensor
from . import loss_functions
from .layer_helpers import FunctionLayer
from .loss_functions import Reduction


class _Loss(FunctionLayer):
    """A loss as a layer. The weights among its options are buffers."""

    _shown = 0

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name, value in options.items():
            if name.endswith("weight"):
                delattr(self, name)
                self.register_buffer(name, None if value is None else Tensor(value))


class CrossEntropyLoss(_Loss):
    """`F.cross_entropy` as a layer."""

    _function = loss_functions.cross_entropy

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight=weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing)


class NLLLoss(_Loss):
    """`F.nll_loss` as a layer."""

    _function = loss_functions.nll_loss

    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: Reduction = "mean") -> None:
        super().__init__(weight=weight, ignore_index=ignore_index, reduction=reduction)


class BCELoss(_Loss):
    """`F.binary_cross_entropy` as a layer."""

    _function = loss_functions.binary_cross_entropy

    def __init__(self, weight: Any = None, *, reduction: Reduction = "mean") -> None:
        super().__init__(weight=weight, reduction=reduction)


class BCEWithLogitsLoss(_Loss):
    """`F.binary_cross_entropy_with_logits` as a layer."""

    _function = loss_functions.binary_cross_entropy_with_logits

    def __init__(self, weight: Any = None, *, reduction: Reduction = "mean", pos_weight: Any = None) -> None:
        super().__init__(weight=weight, reduction=reduction, pos_weight=pos_weight)


class MSELoss(_Loss):
    """`F.mse_loss` as a layer."""

    _function = loss_functions.mse_loss

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)


class L1Loss(_Loss):
    """`F.l1_loss` as a layer."""

    _function = loss_functions.l1_loss

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)


class SmoothL1Loss(_Loss):
    """`F.smooth_l1_loss` as a layer."""

    _function = loss_functions.smooth_l1_loss

    def __init__(self, *, reduction: Reduction = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction, beta=beta)


class HuberLoss(_Loss):
    """`F.huber_loss` as a layer."""

    _function = loss_functions.huber_loss

    def __init__(self, reduction: Reduction = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction, delta=delta)


class KLDivLoss(_Loss):
    """`F.kl_div` as a layer."""

    _function = loss_functions.kl_div

    def __init__(self, *, reduction: Reduction | Literal["batchmean"] = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction, log_target=log_target)


class PoissonNLLLoss(_Loss):
    """`F.poisson_nll_loss` as a layer."""

    _function = loss_functions.poisson_nll_loss

    def __init__(
        self, log_input: bool = True, full: bool = False, *, eps: float = 1e-8, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(log_input=log_input, full=full, eps=eps, reduction=reduction)


class GaussianNLLLoss(_Loss):
    """`F.gaussian_nll_loss` as a layer."""

    _function = loss_functions.gaussian_nll_loss

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: Reduction = "mean") -> None:
        super().__init__(full=full, eps=eps, reduction=reduction)


class MarginRankingLoss(_Loss):
    """`F.margin_ranking_loss` as a layer."""

    _function = loss_functions.margin_ranking_loss

    def __init__(self, margin: float = 0.0, *, reduction: Reduction = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)


class HingeEmbeddingLoss(_Loss):
    """`F.hinge_embedding_loss` as a layer."""

    _function = loss_functions.hinge_embedding_loss

    def __init__(self, margin: float = 1.0, *, reduction: Reduction = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)


class CosineEmbeddingLoss(_Loss):
    """`F.cosine_embedding_loss` as a layer."""

    _function = loss_functions.cosine_embedding_loss

    def __init__(self, margin: float = 0.0, *, reduction: Reduction = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)


class TripletMarginLoss(_Loss):
    """`F.triplet_margin_loss` as a layer."""

    _function = loss_functions.triplet_margin_loss

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        *,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(margin=margin, p=p, eps=eps, swap=swap, reduction=reduction)


class CosineSimilarity(_Loss):
    """`F.cosine_similarity` as a layer."""

    _function = loss_functions.cosine_similarity

    @layer_spelled
    def __init__(self, axis: int = 1, eps: float = 1e-8) -> None:
        super().__init__(axis=axis, eps=eps)


class PairwiseDistance(_Loss):
    """`F.pairwise_distance` as a layer."""

    _function = loss_functions.pairwise_distance

    @layer_spelled
    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdims: bool = False) -> None:
        super().__init__(p=p, eps=eps, keepdims=keepdims)
