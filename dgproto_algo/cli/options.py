"""Command-line options that several subcommands share."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from dgproto_algo.errors import warn
from dgproto_algo.machine import cache_home
from dgproto_algo.spec.flags import FLAGS, SOURCE_FLAGS, SPEED_SWITCHES
from dgproto_algo.spec.resolve import GIVEN_TWICE

if TYPE_CHECKING:
    from dgproto_algo.workflows.predict import TrainedModel

_GROUPS = {
    "labels and splits of your own": SOURCE_FLAGS,
    "for speed on a GPU (off by default, as never tried on one)": SPEED_SWITCHES,
}


def add_flags(parser: argparse._ActionsContainer, *names: str) -> None:
    """Add the named flags of a run to the parser, with their help texts, in their help groups.

    A flag that the user leaves out is absent from the parsed arguments, except ``--device``.
    """
    containers: dict[str, argparse._ActionsContainer] = {}
    for title, members in _GROUPS.items():
        if isinstance(parser, argparse.ArgumentParser) and not {*members}.isdisjoint(names):
            containers |= dict.fromkeys(members, parser.add_argument_group(title))
    for name in names:
        flag = FLAGS[name]
        text = f"{flag.help} (default: {flag.default})" if flag.default else flag.help
        containers.get(name, parser).add_argument(
            f"--{name}",
            default=flag.default if name == "device" else argparse.SUPPRESS,
            help=text.replace("%", "%%"),
            **flag.parsing,
        )


def given_flags(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return, by name, the values of the named flags that the parsed arguments contain."""
    return {name: getattr(args, name) for name in names if name in args}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that name a trained model: ``RUN_DIR`` and ``--selection``."""
    add = parser.add_argument
    add("run", metavar="RUN_DIR", help="a finished run, or a model.pkl")
    add("--selection", help="which model: swad, eoa, iid or last (default: any average, else iid)")


def add_novelty_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags by which a user vouches that images are new to a run."""
    add = parser.add_argument
    add("--new_groups", action="store_true", help="the run has seen none of these images' groups")
    add("--assume_new", action="store_true", help="do not look for images that the run has seen")


def loaded_model(args: argparse.Namespace) -> "TrainedModel":
    """Load the model that the arguments name onto their device, and say which model that is.

    Warns if its predictions depend on the batch or are not calibrated.
    """
    from dgproto_algo.training.devices import choose_device
    from dgproto_algo.workflows.loading import load_model

    model = load_model(args.run, args.selection).to(choose_device(vars(args).get("device", "cpu")))
    model.cache = None if "no_cache" in args else cache_home(vars(args).get("cache_dir"))
    is_fitted_head = model.calibration and model.calibration.takes_features
    if not is_fitted_head:  # whose run has no other model
        print(f"Using the {model.selection} model of {args.run}", file=sys.stderr)
    if model.batch_dependent:
        warn(
            f"{model.algorithm.name}'s prediction for an image may depend on the others given "
            "with it, unless the class sets batch_dependent = False"
        )
    if model.calibration is None:
        warn(
            "without a run's validation results, confidence is not calibrated and unknown is empty"
        )
    return model


class OneHparams(argparse.Action):
    """Refuses a second ``--hparams``, which would silently replace the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        """Store the value of ``--hparams``; exit with an error if a different one came before."""
        if namespace.hparams not in (None, values):
            parser.error(f"--hparams {GIVEN_TWICE}")
        namespace.hparams = values
