"""SigLIP and CLIP, from ``transformers``: the image tower as a backbone, and names as its head."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgproto_algo.backbones.base import Backbone
from dgproto_algo.backbones.published import DownloadError
from dgproto_algo.errors import UserError

PROMPTS = ("a photo of a {}.", "an image of a {}.", "a drawing of a {}.")
_SIGLIP_TOKENS = 64  # it was trained on texts that were padded to this length


def _loaded(kind: str, name: str, **options: Any) -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError(
            f'{name} needs dgproto\'s "language" extra: pip install transformers sentencepiece'
        ) from None
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    folder = Path(name).expanduser()
    try:
        return getattr(transformers, kind).from_pretrained(
            folder if folder.is_dir() else name, **options
        )
    except (OSError, ValueError) as error:
        raise DownloadError(
            f"cannot load {name} ({type(error).__name__}); a backbone with a slash is a DINOv2, "
            "or the hub name or the folder of a SigLIP or a CLIP"
        ) from error


def _config(name: str) -> Any:
    config = _loaded("AutoConfig", name)
    if config.model_type not in ("siglip", "clip"):
        raise UserError(f"{name} is a {config.model_type}, and neither a SigLIP nor a CLIP")
    return config


def resizing_of(name: str) -> str:
    """Return how the model's makers fit an image into its square."""
    return "centre" if _config(name).model_type == "clip" else "bicubic"


def unit_rms(embeddings: Tensor) -> Tensor:
    """Scale each of ``[N, D]`` to a root mean square of 1, as the map ``[N, D, 1, 1]``."""
    return (F.normalize(embeddings.float()) * math.sqrt(embeddings.shape[1]))[..., None, None]


class _Stage(nn.Module):
    """Between stages, T tokens travel as ``[N, D, T, 1]``."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)


class _Stem(_Stage):
    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x).transpose(1, 2)[..., None]


class _Block(_Stage):
    def forward(self, x: Tensor) -> Tensor:
        return self.layers[0](x[..., 0].transpose(1, 2), None).transpose(1, 2)[..., None]


class _SiglipPooling(_Stage):
    def forward(self, x: Tensor) -> Tensor:
        return unit_rms(self.layers(x[..., 0].transpose(1, 2)))


class _ClipPooling(_Stage):
    def forward(self, x: Tensor) -> Tensor:
        return unit_rms(self.layers(x[:, :, 0, 0]))


class VisionLanguage(Backbone):
    """Its feature map has one position: the image's embedding in the space shared with texts."""

    spatial_stages = False

    def __init__(self, name: str, channels: int, side: int, pretrained: bool) -> None:
        super().__init__()
        self.name, config = name, _config(name)
        self._heads: dict[tuple[str, ...], Tensor] = {}
        if (channels, side) != (3, (own := config.vision_config.image_size)):
            raise UserError(f"{name} takes colour images, and needs an image_size of {own}")
        if pretrained:
            model = _loaded("AutoModel", name, dtype=torch.float32)
        else:
            from transformers import AutoModel

            model = AutoModel.from_config(config, dtype=torch.float32)
        tower, processor = model.vision_model, _loaded("AutoImageProcessor", name)
        self.mean, self.std = tuple(processor.image_mean), tuple(processor.image_std)
        self.origin = f"{name}, {'pretrained' if pretrained else 'random initial'} weights"
        self.blocks = nn.ModuleList(map(_Block, tower.encoder.layers))
        width = config.vision_config.hidden_size
        self.pooling: nn.Module
        if config.model_type == "clip":
            self.stem = _Stem(tower.embeddings, tower.pre_layrnorm)
            self.pooling = _ClipPooling(tower.post_layernorm, model.visual_projection)
            self.widths = (width,) * len(self.blocks) + (config.projection_dim,)
        else:
            self.stem = _Stem(tower.embeddings)
            self.pooling = _SiglipPooling(tower.post_layernorm, tower.head)
            self.widths = (width,) * (len(self.blocks) + 1)
        self.train()

    def stages(self) -> dict[str, list[nn.Module]]:
        stages: dict[str, list[nn.Module]] = {"stem": [self.stem]}
        stages |= {f"block{at}": [block] for at, block in enumerate(self.blocks, start=1)}
        stages[f"block{len(self.blocks)}"].append(self.pooling)
        return stages

    @torch.no_grad()
    def head_of_names(self, descriptions: tuple[str, ...]) -> Tensor:
        if descriptions not in self._heads:
            self._heads[descriptions] = self._head(descriptions)
        return self._heads[descriptions]

    def _head(self, descriptions: tuple[str, ...]) -> Tensor:
        """The text tower is large, and so is loaded for this alone."""
        model = _loaded("AutoModel", self.name, dtype=torch.float32)
        tokenizer = _loaded("AutoTokenizer", self.name)
        options: Any = {"padding": True, "truncation": True, "return_tensors": "pt"}
        if model.config.model_type == "siglip":
            length = min(_SIGLIP_TOKENS, model.config.text_config.max_position_embeddings)
            options |= {"padding": "max_length", "max_length": length}
        rows = []
        for description in descriptions:
            tokens = tokenizer([prompt.format(description) for prompt in PROMPTS], **options)
            texts = model.get_text_features(input_ids=tokens["input_ids"]).pooler_output
            rows.append(F.normalize(texts).mean(dim=0))
        return F.normalize(torch.stack(rows)) * model.logit_scale.exp() / math.sqrt(self.n_outputs)
