"""The ``everyrank plan`` command."""

import argparse
import json
import os
import re
import shlex
from typing import Any

from everyrank.errors import BadInput
from everyrank.flags import Parser, number
from everyrank.plan import report, request, sources, text
from everyrank.plan.config import Uncovered, quantization
from everyrank.plan.state import Counts, parse_count
from everyrank.plan.tables import FINETUNE, GPUS, LIMITS, MODELS, PRESETS


def _size(given: str) -> int:
    """A whole number, in which ``8k`` is 8,192 and commas may part the thousands."""
    match = re.fullmatch(r"([0-9]{1,3}(?:,[0-9]{3})+|[0-9]{1,12})(k?)", given.strip().lower())
    size = int(match[1].replace(",", "")) * (1024 if match[2] else 1) if match else 0
    if not 1 <= size <= LIMITS["size"]:
        raise argparse.ArgumentTypeError(
            f"must be from 1 to {LIMITS['size']:,}, as in 8192 or 8k, not {given!r}"
        )
    return size


def _gpu(name: str) -> str:
    def plain(name: str) -> str:
        return re.sub(r"nvidia|tesla|geforce|sxm\d?|[ _-]", "", name.lower())

    names = {
        plain(spelling): known
        for known, gpu in GPUS.items()
        for spelling in (known, *gpu["device_names"])
    }
    if plain(name) not in names:
        raise argparse.ArgumentTypeError(
            f"{name!r} is not one of {', '.join(GPUS)}. For another, name the nearest, "
            "and add --memory"
        )
    return names[plain(name)]


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    gpus = number(int, 1, LIMITS["gpus"])
    add("--gpu", type=_gpu, default="H100", help=f"{', '.join(GPUS)} (default: H100)")
    add("--gpus", type=gpus, default=8, metavar="N", help="on all nodes together (default: 8)")
    add("--gpus-per-node", type=gpus, metavar="N", help="default: the most, up to 8, that divides")
    add("--memory", type=number(float, 0.1, 10_000), metavar="GB", help="of one GPU")
    add("--network", type=number(float, 0.1, 100_000), metavar="GBIT", help="a node's Gbit/s")


def _parser() -> Parser:
    parser = Parser(
        prog="everyrank plan",
        description="List the ways to train a transformer on your GPUs that fit, best first. "
        "Every figure is an estimate. The exit status is 1 if nothing fits.",
    )
    add = parser.add_argument
    add(
        "model",
        help=f"a preset ({', '.join(PRESETS | MODELS)}), a name on the Hugging Face Hub, a "
        "config.json or its folder, or a count of parameters such as 7.5B, for the state alone",
    )
    add_cluster_flags(parser)
    add("--batch", type=_size, metavar="N", help="sequences in a step, on all GPUs together")
    add("--context", type=_size, metavar="N", help="the sequence length. 8k is 8,192 tokens")
    add("--precision", type=str.lower, choices=["auto", "bf16", "fp16", "fp32"])
    add("--optimizer", type=str.lower, choices=["adamw", "muon"])
    add(
        "--host-memory",
        type=number(float, 0.1, LIMITS["host_memory"]),
        metavar="GB",
        help="a node's CPU memory (default: twice that of its GPUs)",
    )
    add("--all", action="store_true", help="show every layout that fits, each with its command")
    add("--json", action="store_true", help="print all of it as JSON")
    add(
        "--trainer",
        choices=["language_model", "finetune"],
        help="default: finetune for a published model or a folder with weights",
    )
    add = parser.add_argument_group("fine-tuning (each implies --trainer finetune)").add_argument
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add("--lora", type=number(int, 0, LIMITS["lora"]), metavar="RANK", help="0 trains every weight")
    add("--offload", **switch, help="keep weights, gradients and optimizer in CPU memory")
    add("--four-bit", **switch, help=f"QLoRA's frozen base (default --lora: {FINETUNE['lora']})")
    return parser


def _report(name: str, given: request.Given) -> dict[str, Any]:
    if name.lower().endswith(".py"):
        raise BadInput(
            "plan takes a model, and works from formulas for our trainers. For a script of your "
            f"own, run: everyrank simulate --gpu {given['gpu']} --gpus {given['gpus']} "
            f"{shlex.quote(name)}"
        )
    if not os.path.exists(name) and (parameters := parse_count(name)):
        return request.for_count(Counts(parameters, linear=parameters), [], given)
    try:
        job = sources.find_job(name, request.asks_to_finetune(given))
    except Uncovered as uncovered:
        notes = [f"The formulas do not cover {uncovered.what}, so this is its state alone."]
        if row := sources.listed(name):
            return request.for_count(Counts(**row["counts"]), notes, given)
        counts, built = sources.count_parameters(uncovered)
        notes.append(f"The count is that of transformers' {built}.")
        if quantization(uncovered.config) and "four_bit" not in given:
            notes.append(report.QUANTIZED)
        return request.for_count(counts, notes, given)
    return request.for_job(job, given)


def main(argv: list[str]) -> int:
    """Print the plan. Returns 0, or 1 if nothing fits. Raises :class:`everyrank.BadInput`."""
    flags = _parser().parse_args(argv)
    given = {name: value for name, value in vars(flags).items() if value is not None}
    found = _report(flags.model, given)
    if flags.json:
        print(json.dumps(found, indent=2))
    elif "layouts" not in found:
        print(text.render_state(found))
    else:
        print(text.render(found, flags.all))
    return 0 if found.get("layouts") or found.get("state_fits") else 1
