"""``RotatedDigits`` for a checkout, and label noise for all of its datasets."""

from types import ModuleType
from typing import Any

from dgproto_algo.domainbed import noise, script
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.spec.catalog import DATASETS


def extend(module: ModuleType) -> None:
    script.take_plugin_flags()  # every script imports this module before it parses its flags
    if "RotatedDigits" not in vars(module):
        vars(module)["RotatedDigits"] = _rotated_digits(module.MultipleDomainDataset)
        # Its collector drops the datasets that it does not list, but its sweep runs them all.
        if script.running("collect_results"):
            module.DATASETS.append("RotatedDigits")
    noise.extend(module)


def _rotated_digits(base: type) -> type:
    """Return the dataset in DomainBed's form: a list of ``(x, y)`` datasets."""
    name = "RotatedDigits"
    info = DATASETS[name]

    def __init__(self: Any, root: str | None, test_envs: list[int], hparams: Hparams) -> None:
        import torch
        from torch.utils.data import TensorDataset

        from dgproto_algo.data.sources.generated import generate

        data = generate(name, root, getattr(script.train_args(), "trial_seed", 0))
        x = torch.as_tensor(data.pixels).permute(0, 3, 1, 2).contiguous() / 255
        pairs = zip(x.split(data.sizes), torch.tensor(data.labels).split(data.sizes), strict=True)
        self.datasets = [TensorDataset(*pair) for pair in pairs]
        self.input_shape, self.num_classes = data.input_shape, len(data.classes)

    members = {
        "__init__": __init__,
        "__module__": base.__module__,
        "ENVIRONMENTS": list(info.domains),
        "N_STEPS": info.steps,
        "CHECKPOINT_FREQ": info.checkpoint_freq,
        "N_WORKERS": 0,  # the images are tensors already
    }
    return type(name, (base,), members)
