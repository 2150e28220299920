"""Put a run's flags on a command line."""

import argparse
from typing import Any

from dgproto_algo.spec.flags import FLAGS, SOURCE_FLAGS, SPEED_SWITCHES
from dgproto_algo.spec.resolve import GIVEN_TWICE

_GROUPS = {
    "labels and splits of your own": SOURCE_FLAGS,
    "for speed on a GPU (off by default, as never tried on one)": SPEED_SWITCHES,
}


def add_flags(parser: argparse._ActionsContainer, *names: str) -> None:
    """Add these flags. Only ``--device`` is among the parsed arguments when it is not given."""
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
    return {name: getattr(args, name) for name in names if name in args}


class OneHparams(argparse.Action):
    """Refuses a second ``--hparams``, which would silently replace the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        if namespace.hparams not in (None, values):
            parser.error(f"--hparams {GIVEN_TWICE}")
        namespace.hparams = values
