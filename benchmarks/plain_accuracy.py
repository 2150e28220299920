"""A control for our accuracy: ERM by the paper's recipe in torchvision, with none of dgproto.

Trains on PACS in bf16 on the CPU, with sketch held out and the splits of DomainBed's trial 0. It
prints the accuracy on 300 sketches as it goes, and last that of the mean weights after step 100.
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from PIL.Image import Image, Resampling
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import RandomResizedCrop

from benchmarks.plain import CROP_AREA, domains

SKETCH = 3
BATCH_SIZE = 8
INTERVAL = 100


class Network(nn.Module):
    def __init__(self, architecture: str, num_classes: int) -> None:
        super().__init__()
        self.backbone = torchvision.models.get_model(architecture)
        published = timm.create_model(f"{architecture}.tv_in1k", pretrained=True)
        self.backbone.load_state_dict(published.state_dict())
        self.head = nn.Linear(self.backbone.fc.in_features, num_classes)
        self.backbone.fc = nn.Identity()
        self.backbone.eval().to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            features = self.backbone(x.contiguous(memory_format=torch.channels_last))
        return self.head(features.float())


class CropOfSquare(RandomResizedCrop):
    """Draws the same box, and cuts it from the image resized to a square, as dgproto does."""

    def forward(self, image: Image) -> Image:
        top, left, height, width = self.get_params(image, self.scale, self.ratio)
        box = np.array([left, top, left + width, top + height]) * self.size[0] / (image.size * 2)
        square = image.resize(self.size, Resampling.BILINEAR)
        return square.resize(self.size, Resampling.BILINEAR, tuple(box))


def in_split(count: int, env: int) -> list[int]:
    seed = int(hashlib.md5(str((0, env)).encode()).hexdigest(), 16) % 2**31
    return np.random.RandomState(seed).permutation(count)[int(0.2 * count) :].tolist()


@torch.no_grad()
def report(model: nn.Module, data: ImageFolder, images: list[int]) -> str:
    predicted = torch.cat([model(x).argmax(1) for x, _ in DataLoader(Subset(data, images), 16)])
    labels = torch.tensor(data.targets)[images]
    hits = 100.0 * (predicted == labels)
    by_class = (f"{name} {hits[labels == c].mean():.0f}" for c, name in enumerate(data.classes))
    return f"{hits.mean():.1f} ({', '.join(by_class)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=["resnet18", "resnet50"])
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--image_size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=501)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--resample_twice", action="store_true", help="crop as dgproto does")
    args = parser.parse_args()
    if args.steps <= INTERVAL + 1:
        parser.error(f"the average needs more than {INTERVAL + 1} steps")
    torch.manual_seed(args.seed)
    random = np.random.default_rng(args.seed)
    data = domains(args.data_dir, SKETCH, args.image_size)
    if args.resample_twice:
        for source in data[:SKETCH]:
            source.transform.transforms[0] = CropOfSquare(args.image_size, CROP_AREA)
    splits = [in_split(len(domain), env) for env, domain in enumerate(data)]
    model = Network(args.architecture, len(data[SKETCH].classes))
    optimizer, mean = torch.optim.Adam(model.parameters(), 5e-5, fused=True), AveragedModel(model)
    for step in range(args.steps):
        drawn = [data[e][i] for e in range(SKETCH) for i in random.choice(splits[e], BATCH_SIZE)]
        x, y = torch.utils.data.default_collate(drawn)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step > INTERVAL:
            mean.update_parameters(model)
        if step and step % INTERVAL == 0:
            print(f"step {step}:", report(model, data[SKETCH], splits[SKETCH][:300]), flush=True)
    print("mean weights:", report(mean, data[SKETCH], splits[SKETCH]))


if __name__ == "__main__":
    main()
