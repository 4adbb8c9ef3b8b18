"""Fine-tune, export and publish. The same command again resumes."""

import argparse
import os

from ftrun.cli.parsing import add_settings, settings_from
from ftrun.input_checks import check_inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    check_inputs(settings)

    from ftrun import finishing, train
    from ftrun.launching import cluster

    if (code := cluster.spread(settings, os.environ)) is not None:
        return code
    print(finishing.closing_lines(settings, train(settings)))
    return 0
