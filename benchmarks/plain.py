"""The baseline without a checkout: ERM in ordinary PyTorch, organised as DomainBed's loop is.

It decodes and augments with torchvision in loader processes, keeps batch norm frozen but unfolded,
and scores every image at every checkpoint.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

CROP_AREA = (0.7, 1)


class PlainERM(nn.Module):
    def __init__(self, architecture: str, num_classes: int, pretrained: bool = True) -> None:
        super().__init__()
        weights = "IMAGENET1K_V1" if pretrained else None
        self.network = torchvision.models.get_model(architecture, weights=weights).eval()
        self.network.fc = nn.Linear(self.network.fc.in_features, num_classes)
        self.optimizer = torch.optim.Adam(self.parameters(), lr=5e-5)

    def predict(self, x: Tensor) -> Tensor:
        return self.network(x)

    def update(self, minibatches: Sequence[Sequence[Tensor]]) -> float:
        x, y = map(torch.cat, zip(*minibatches, strict=True))
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.predict(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.item()


def domains(data_dir: Path, held_out: int = 0, side: int = 224) -> list[ImageFolder]:
    """Return PACS's domains. The held-out one is not augmented."""
    ending = [
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    augmented = [
        transforms.RandomResizedCrop(side, CROP_AREA),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(*[0.3] * 4),
        transforms.RandomGrayscale(),
    ]
    resized = [transforms.Resize((side, side))]
    return [
        ImageFolder(path, transforms.Compose((resized if env == held_out else augmented) + ending))
        for env, path in enumerate(sorted((data_dir / "PACS").iterdir()))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture")
    parser.add_argument("--data_dir", type=Path)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--checkpoint_freq", type=int)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = domains(args.data_dir)
    model = PlainERM(args.architecture, len(data[0].classes)).to(device)
    loaders = [
        DataLoader(d, 8, sampler=RandomSampler(d, True, 8 * args.steps), num_workers=2)
        for d in data[1:]
    ]
    for step, batches in enumerate(zip(*loaders, strict=True)):
        model.update([(x.to(device), y.to(device)) for x, y in batches])
        if step % args.checkpoint_freq == 0 or step == args.steps - 1:
            with torch.no_grad():
                for domain in data:
                    loader = DataLoader(domain, 64, num_workers=2)
                    hits = (model.predict(x.to(device)).argmax(1).cpu() == y for x, y in loader)
                    print(step, sum(int(hit.sum()) for hit in hits) / len(domain))


if __name__ == "__main__":
    main()
