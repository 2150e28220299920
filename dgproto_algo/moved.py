"""Where the modules and names of earlier releases are now. Their old imports keep working."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old module and its new one, or the several that it was split into. All are in dgproto_algo.
MODULES = {
    "data.archives": "data.sources.archives",
    "data.download": "data.sources.download",
    "data.files": "data.sources.files",
    "data.generated": "data.sources.generated",
    "data.layout": "data.sources.layout",
    "results.closing": "runs.closing",
    "results.runfiles": "runs.files",
    "results.text": "text",
    "textfiles": "text",
    "training.cleaner": "callbacks.cleaner",
    "training.config": "runs.config",
    "training.loading": "inference.loading",
    "training.probes": "inference.probes",
    "training.selection": "callbacks.swad callbacks.eoa training.finish",
    "training.suspects": "cleaning.suspects",
    "training.swad": "callbacks.valley",
    "training.trained": "inference.trained",
}
# A name that left a module which is still there. With "()", the value is what the new name returns.
NAMES = {
    "catalog:check_algorithm": "registry:check_algorithm",
    "catalog:dataset_info": "registry:dataset_info",
    "cleaning.opinions:dealt": "cleaning.opinions:fold_order",
    "cleaning.verdict:spared": "cleaning.verdict:protect_small_classes",
    "data.sources.layout:Layout": "data.table:ImageTable",
    "hparams:HPARAMS": "hparams.owners:all_hparams()",
    "hparams.declarations:GROUPS": "hparams.reference:groups()",
    "hparams.declarations:HPARAMS": "hparams.owners:all_hparams()",
    "plugin.hparams:OUR_KEYS": "plugin.hparams:our_keys()",
    "results.reading:Found": "results.finding:Found",
    "results.reading:find_runs": "results.finding:find_runs",
    "training.log:Curve": "callbacks.logs:Curve",
    "training.run:choose_device": "training.devices:choose_device",
    "training.speed:set_precision": "training.precision:set_precision",
    "training.weights:wearing": "training.weights:using_weights",
}
_PACKAGE = "dgproto_algo."


def forwarding(module: str) -> Callable[[str], Any]:
    """Return the ``__getattr__`` of a module that is in ``NAMES``."""

    def __getattr__(name: str) -> Any:
        home, _, new = NAMES.get(f"{module.removeprefix(_PACKAGE)}:{name}", "").partition(":")
        if not home:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        found = getattr(import_module(_PACKAGE + home), new.removesuffix("()"))
        return found() if new.endswith("()") else found

    return __getattr__


def find_spec(name: str) -> ModuleSpec | None:
    loader: Any = _Loader()
    return ModuleSpec(name, loader) if name.removeprefix(_PACKAGE) in MODULES else None


class _Loader:  # importing importlib.abc would slow --help
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = MODULES[module.__name__.removeprefix(_PACKAGE)].split()
        homes = [import_module(_PACKAGE + name) for name in names]
        if len(homes) == 1:  # the very same object, so that patching one patches both
            sys.modules[module.__name__] = homes[0]
        for home in homes:
            vars(module).update({k: v for k, v in vars(home).items() if not k.startswith("__")})
