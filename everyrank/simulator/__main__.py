"""python -m everyrank.simulator [OPTIONS] ARGS... runs `python ARGS...` on simulated GPUs."""

import argparse
import signal
import subprocess
import sys

from everyrank import simulator
from everyrank.errors import BadInput

OPTIONS = {
    "--gpus": "how many (default: 2)",
    "--capability": "the compute capability: 75 is a T4 (default: 80)",
    "--driver": "the driver's CUDA version: 12040 is 12.4 (default: 13000)",
    "--memory": "the bytes of each GPU (default: 16 GiB)",
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(usage=__doc__, argument_default=argparse.SUPPRESS)
    for option, text in OPTIONS.items():
        parser.add_argument(option, type=int, metavar="N", help=text)
    ours = 0  # argparse would take Python's own options, such as -m, for mistakes
    while ours < len(arguments) and arguments[ours].split("=")[0] in (*OPTIONS, "-h", "--help"):
        ours += 1 if "=" in arguments[ours] else 2
    settings = vars(parser.parse_args(arguments[:ours]))
    try:
        env = simulator.environment(**settings)
    except BadInput as error:
        parser.exit(error.status, f"error: {error}\n")
    # This process stays, to remove the scratch folder afterwards.
    with subprocess.Popen([sys.executable, *arguments[ours:]], env=env) as child:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
        signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
