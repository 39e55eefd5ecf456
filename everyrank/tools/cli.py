"""The ``everyrank`` command: list, run and copy the programs, and start the tools."""

import argparse
import importlib
import runpy
import shlex
import sys
from pathlib import Path

from everyrank import catalog
from everyrank.errors import BadInput
from everyrank.launch.output import Tolerant
from everyrank.tools import arguments

#: Each tool's module, whose ``main(argv)`` reads its flags and returns the status, and its purpose.
TOOLS = {
    "diagnose": (
        "diagnose",
        "find why a job failed, hung or ran slowly, from its logs, dumps or traces",
    ),
    "doctor": ("doctor", "check a machine or a cluster before a job"),
    "gpu-check": (
        "tools.gpu_check",
        "run every program and benchmark on your GPUs, and save the results",
    ),
    "plan": ("plan", "find the layouts in which a model fits your GPUs"),
    "puzzle": ("tools.puzzle", "practise on a faulty job, and have your fix graded"),
    "simulate": (
        "tools.simulate.cli",
        "run your unchanged script on any number of simulated GPUs",
    ),
    "verify": (
        "tools.verify.script.cli",
        "run your unchanged script for a few steps, and look for silent faults",
    ),
}


def list_programs() -> None:
    programs = catalog.programs()
    width = max(len(program.name) for program in programs)
    for program in programs:
        print(f"{program.name:{width}}  {program.title}")


def run(main: Path, flags: list[str]) -> None:
    import everyrank.launch.early  # noqa: F401  (it starts the fork server)

    sys.argv = [str(main), *flags]
    sys.path.insert(0, str(main.parent))
    runpy.run_path(str(main), run_name="__main__")


def copy(program: catalog.Program, folder: Path) -> None:
    files = {folder / p.relative_to(program.folder): p.read_bytes() for p in program.files()}
    arguments.write_new_files(folder, files)
    launcher = "torchrun --standalone --nproc-per-node 2" if program.is_template else "python"
    print(f"Copied {program.name}. Run it with: {launcher} {shlex.quote(str(folder / 'main.py'))}")


def main() -> None:
    # After `| head` has left, a command still runs to its end and has its own exit status.
    sys.stdout = Tolerant(sys.stdout)
    parser = argparse.ArgumentParser(prog="everyrank", description="Distributed PyTorch lessons.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="list the programs, in reading order")
    run_parser = commands.add_parser("run", help="run a program")
    run_parser.add_argument("name", help="a program's name, or the path of a copy")
    run_parser.add_argument("flags", nargs=argparse.REMAINDER, help="see: run NAME --help")
    copy_parser = commands.add_parser("copy", help="copy a program into a folder, to change it")
    copy_parser.add_argument("name")
    copy_parser.add_argument("dir", type=Path)
    for name, (_, purpose) in TOOLS.items():
        commands.add_parser(name, help=purpose)
    is_tool = len(sys.argv) > 1 and sys.argv[1] in TOOLS
    args = parser.parse_args(sys.argv[1:2] if is_tool else None)
    try:
        if is_tool:
            sys.stderr = Tolerant(sys.stderr)
            # The reports have signs such as ×, which not every terminal's encoding has.
            sys.stdout.reconfigure(errors="replace")
            if args.command == "verify":
                importlib.import_module("everyrank.launch.early")  # it imports torch meanwhile
            module, _ = TOOLS[args.command]
            tool = importlib.import_module(f"everyrank.{module}")
            sys.exit(tool.main(sys.argv[2:]))
        elif args.command == "list":
            list_programs()
        elif args.command == "run":
            run(catalog.main_file(args.name), args.flags)
        else:
            copy(catalog.find(args.name), args.dir.expanduser())
    except BadInput as error:
        parser.exit(error.status, f"error: {error}\n")
    except KeyboardInterrupt:
        if not is_tool:  # a program's own hook puts it in run.json
            raise
        parser.exit(130, "interrupted\n")
