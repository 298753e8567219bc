"""Choose the command, and turn a refusal into one line."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from typing import NoReturn

from shardwright.cli import calibrate, plan, verify
from shardwright.errors import ShardwrightError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ShardwrightError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="shardwright", description="Run an unmodified PyTorch model across many devices.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("shardwright"))
    commands = parser.add_subparsers(required=True)
    for name, module in {"plan": plan, "verify": verify, "calibrate": calibrate}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    try:
        arguments = parser.parse_args(argv)
        arguments.run(arguments)
    except ShardwrightError as error:
        print("shardwright:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
