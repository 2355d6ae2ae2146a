"""`lowtide annotate`: writes `layer_ann` into a saved graph, as ONNX Runtime's tool does."""

from __future__ import annotations

import argparse
import os
import sys

from lowtide._cli.common import SUCCESS, Commands, show
from lowtide._native import C


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "annotate",
        help="write layer annotations into an exported graph",
        description="Each line of the config is 'annotation: substring, substring, ...'. A node "
        "gets the annotation of the last substring that is in its name.",
    )
    for flag, meaning in (
        ("--config_file_path", "the config"),
        ("--model_path", "the graph, from export()"),
        ("--annotated_model", "where to write the result"),
    ):
        parser.add_argument(flag, metavar="FILE", required=True, help=meaning)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    paths = options.model_path, options.config_file_path, options.annotated_model
    counts = C.annotate(*map(os.fsencode, paths))
    for substring in counts.unmatched:
        print(f"lowtide: {substring!r} is in no node's name", file=sys.stderr)
    lines = [f"{annotation}: {count}" for annotation, count in counts.annotated.items()]
    lines.append(f"annotated {sum(counts.annotated.values())} of {counts.nodes} nodes")
    data = {"nodes": counts.nodes, "annotated": counts.annotated, "unmatched": counts.unmatched}
    show(options, data, "\n".join(lines))
    return SUCCESS
