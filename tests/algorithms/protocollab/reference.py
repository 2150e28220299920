"""The paper's equations, one sample and one element at a time. Shares no code with the product."""

import itertools
import math

import torch


def softmax(logits):
    return logits.exp() / logits.exp().sum()


def cbam(module, z):
    """A, for one feature map [D, H, W]."""
    depth, height, width = z.shape

    def mlp(vector):
        return module.excite.weight @ (module.squeeze.weight @ vector).clamp(min=0)

    means = torch.stack([z[d].mean() for d in range(depth)])
    peaks = torch.stack([z[d].max() for d in range(depth)])
    z = z * 2 / (1 + (-mlp(means) - mlp(peaks)).exp())[:, None, None]
    gate = torch.zeros(height, width, dtype=z.dtype)
    for i, j, u, v in itertools.product(range(height), range(width), repeat=2):
        if abs(u - i) <= 3 and abs(v - j) <= 3:
            weight = module.spatial.weight[0, :, u - i + 3, v - j + 3]
            gate[i, j] += weight[0] * z[:, u, v].mean() + weight[1] * z[:, u, v].max()
    return z * 2 / (1 + (-gate).exp())


def h(model, z):
    return model.classifier(z.sum(dim=(1, 2)) / (z.shape[1] * z.shape[2]))


def mask(model, z, label):
    """Eq. 4 to 7."""
    z = z.detach().requires_grad_()
    attended = model.hparams["attention_grad"] == "attended"
    (gradient,) = torch.autograd.grad(h(model, cbam(model.cbam, z) if attended else z)[label], z)
    values = sorted(gradient.flatten().tolist())
    k = min(math.floor(model.hparams["percentile"] * len(values) / 100) + 1, len(values))
    return (gradient >= values[k - 1]).to(z.dtype)


def dilate(m):
    out = torch.zeros_like(m)
    for d, i, j in itertools.product(*map(range, m.shape)):
        spatial = m[d, max(i - 1, 0) : i + 2, max(j - 1, 0) : j + 2].max()
        out[d, i, j] = (spatial + m[max(d - 1, 0) : d + 2, i, j].max()) / 2
    return out


def losses(model, zs, ys, negatives, seen):
    """Return every term. `seen` lists each class's embeddings so far, and is added to."""
    hp, n = model.hparams, len(ys)
    embeddings = [model.alignment.project(z.mean(dim=(1, 2))) for z in zs]
    for embedding, y in zip(embeddings, ys, strict=True):
        seen.setdefault(y, []).append(embedding.detach())
    main = margin = align = pos = neg = 0
    for z, y, y_neg, embedding in zip(zs, ys, negatives, embeddings, strict=True):
        f = softmax(h(model, cbam(model.cbam, z)))
        main += -f[y].log() / n  # Eq. 12
        others = sorted((k for k in range(len(f)) if k != y), key=lambda k: -f[k].item())
        for k in others[: hp["top_k"]]:
            margin += (hp["margin"] - (f[y] - f[k]).abs()).clamp(min=0) * 24 / n  # Eq. 1
        squared = ((embedding - sum(seen[y]) / len(seen[y])) ** 2).sum()  # Eq. 2
        align += (squared.sqrt() if squared > 0 else squared) * 24 / n  # Eq. 3
        m_pos, m_neg = mask(model, z, y), mask(model, z, y_neg)
        pos += -softmax(h(model, z * dilate(m_pos)))[y].log() / n  # Eq. 8
        p = softmax(h(model, cbam(model.cbam, z * (m_neg / 2 + (1 - m_pos) / 2))))[y_neg]  # Eq. 10
        neg += -(p if hp["neg_loss"] == "ce" else 1 - p).log() / n  # Eq. 9
    collab = pos + hp["lambda_neg"] * neg  # Eq. 11
    weighted = hp["lambda_margin"] * margin + hp["lambda_align"] * align
    return {
        "loss": main + weighted + hp["lambda_collab"] * collab,  # Eq. 13
        "loss_main": main,
        "loss_margin": margin,
        "loss_align": align,
        "loss_collab": collab,
        "loss_pos": pos,
        "loss_neg": neg,
    }
