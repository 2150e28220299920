"""Class prototypes and the alignment to them (Eq. 2 and 3)."""

import torch
from torch import Tensor, nn

HIDDEN_WIDTH = 512


def alignment_loss(embeddings: Tensor, y: Tensor, prototypes: Tensor) -> Tensor:
    """Return ``Σ_n ‖e_n − m_y‖₂`` for embeddings ``[N, P]`` and prototypes ``[C, P]`` (Eq. 3).

    A class's first sample lies at distance 0, where this norm's gradient is 0.
    """
    return torch.linalg.vector_norm(embeddings - prototypes[y], dim=1).sum()


class PrototypeAlignment(nn.Module):
    """The projection head, and the mean embedding of every sample seen so far in each class.

    The head's last layer starts at ``init_scale`` times its usual size. The cheapest way to lower
    Eq. 3 is to shrink everything, and through a full-sized head that pull reaches the backbone
    strongly enough to wipe out its features before the classifier has learned to use them.
    """

    prototypes: Tensor
    counts: Tensor

    def __init__(self, width: int, proj_dim: int, num_classes: int, init_scale: float) -> None:
        super().__init__()
        self.project = nn.Sequential(
            nn.Linear(width, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, proj_dim)
        )
        for parameter in self.project[-1].parameters():
            parameter.detach().mul_(init_scale)
        self.register_buffer("prototypes", torch.zeros(num_classes, proj_dim))
        self.register_buffer("counts", torch.zeros(num_classes, dtype=torch.int64))

    def forward(self, features: Tensor, y: Tensor) -> Tensor:
        """Return the loss for pooled ``features``, after updating the prototypes if training."""
        embeddings = self.project(features).to(self.prototypes.dtype)
        if self.training:
            self.absorb(embeddings.detach(), y)
        return alignment_loss(embeddings, y, self.prototypes)

    def absorb(self, embeddings: Tensor, y: Tensor) -> None:
        """Eq. 2, as a correction to the old mean.

        Sums are masked, not scattered or multiplied as matrices: the first is not deterministic
        on a GPU, and the second would run in low precision under autocast or TF32.
        """
        member = y[:, None] == torch.arange(len(self.counts), device=y.device)
        self.counts += member.sum(dim=0)
        shift = (member[:, :, None] * (embeddings - self.prototypes[y])[:, None]).sum(dim=0)
        self.prototypes += shift / self.counts.clamp(min=1)[:, None]

    def spread(self) -> Tensor:
        """Return the mean distance between the prototypes of the classes seen so far."""
        seen = (self.counts > 0).to(self.prototypes.dtype)
        distances = torch.cdist(
            self.prototypes, self.prototypes, compute_mode="donot_use_mm_for_euclid_dist"
        )
        pairs = seen.sum() * (seen.sum() - 1)
        return (distances * seen[:, None] * seen).sum() / pairs.clamp(min=1)
