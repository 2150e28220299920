"""Parse the command line and hand over. Subcommands import their heavy parts only when they run."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from dgproto_algo import __version__
from dgproto_algo.cli.options import add_plugin_argument
from dgproto_algo.errors import exit_code_of
from dgproto_algo.spec.plugins import load_plugins

COMMANDS = (
    "train",
    "download",
    "check",
    "audit",
    "predict",
    "suspects",
    "ensemble",
    "collect",
    "plot",
)


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the page of usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="dgproto", description="Domain generalization with noisy labels.")
    parser.add_argument("--version", action="version", version=f"dgproto {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {name: import_module(f"dgproto_algo.cli.{name}") for name in COMMANDS}
    for name, command in commands.items():
        summary = (command.__doc__ or "").splitlines()[0]
        command.add_arguments(own := subparsers.add_parser(name, help=summary, description=summary))
        add_plugin_argument(own)
    args = parser.parse_args(argv)
    chosen = commands[vars(args).pop("command")]

    def run() -> int | None:
        load_plugins(vars(args).setdefault("plugin", []))
        return chosen.run(args)

    return exit_code_of(run)
