"""Margin ranking against each sample's ambiguous classes (Eq. 1)."""

from torch import Tensor


def margin_loss(logits: Tensor, y: Tensor, margin: float, top_k: int) -> Tensor:
    """Return ``Σ_n Σ_k max(η − |f_y − f_k|, 0)``, where ``f`` is the softmax.

    Args:
        logits: ``[N, C]``.
        y: the labels, ``[N]``.
        margin: η.
        top_k: k runs over this many best-scored classes other than ``y``, at most C − 1.
    """
    f = logits.softmax(dim=1)
    others = f.scatter(1, y[:, None], -1.0)
    ambiguous = others.topk(min(top_k, f.shape[1] - 1), dim=1).values
    return (margin - (f.gather(1, y[:, None]) - ambiguous).abs()).relu().sum()
