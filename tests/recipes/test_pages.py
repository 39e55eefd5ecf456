"""Each recipe's page, followed from top to bottom on each of its platforms."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from sphinx_gallery.py_source_parser import split_code_and_text_blocks

from everyrank import catalog
from everyrank.tools import cli
from tests import harness, processes
from tests.recipes.scripts import project
from tests.recipes.test_hyperpod_slinky import KEY
from tests.recipes.test_slurm import TEMPLATE

#: What the clouds' own commands would have answered.
ECR = "111122223333.dkr.ecr.us-west-2.amazonaws.com/everyrank"
ANSWERS = {
    "PROJECT": "my-project",
    "REPOSITORY": ECR,
    "EFS": "fs-0123456789abcdef0",
    "SUBNET": "subnet-0123456789abcdef0",
    "SECURITY_GROUP": "sg-0123456789abcdef0",
}
PAGES = [
    ("slurm", None),
    ("hyperpod_slinky", None),
    *(("kuberay", platform) for platform in ("gke", "eks", "kind")),
    ("sagemaker", None),
    ("own-code", None),
]


def indentation(line):
    return len(line) - len(line.lstrip())


def shell_lines(name, platform):
    """The page's commands in order, without those in the tabs of other platforms."""
    if name == "own-code":
        guide = (catalog.ROOT / "guides/own-code.md").read_text(encoding="utf-8")
        commands = "".join(re.findall(r"```bash\n(.*?)```", guide, re.S))
        return commands.replace("\\\n", "").splitlines()
    blocks = split_code_and_text_blocks(catalog.find(name).main)[1]
    prose = "\n".join(block.content for block in blocks if block.type == "text")
    found, code_depth, other_tab_depth = [], None, None
    for line in filter(str.strip, prose.splitlines()):
        depth = indentation(line)
        if other_tab_depth is not None and depth >= other_tab_depth:
            continue
        other_tab_depth = None
        if code_depth is not None and depth > code_depth:
            found.append(line.strip())
        else:
            code_depth = depth if line.strip() == ".. code-block:: bash" else None
            if line.split()[0] == ":sync:" and line.split()[1] != platform:
                other_tab_depth = depth
    return "\n".join(found).replace("\\\n", "").splitlines()


def between(lines, first, last):
    """From the last line that starts with ``first``, to the next that has ``last``."""
    start = max(i for i, line in enumerate(lines) if line.startswith(first))
    end = next(i for i, line in enumerate(lines) if i >= start and last in line)
    return lines[start : end + 1]


def used_before_set(lines):
    known, unset = set(), []
    for line in lines:
        unset += [name for name in re.findall(r"\$\{?([A-Za-z]\w*)", line) if name not in known]
        known.update(re.findall(r"^(?:export )?(\w+)=", line))
        known.update(re.findall(r"^read -rs (\w+)", line))
    return unset


@pytest.mark.parametrize(("name", "platform"), PAGES)
def test_every_variable_is_set_before_it_is_used(name, platform):
    assert used_before_set(shell_lines(name, platform)) == []


def test_a_variable_that_is_never_set_is_found():
    lines = shell_lines("kuberay", "eks")
    assert set(used_before_set(line for line in lines if not line.startswith("EFS="))) == {"EFS"}


def everyrank_commands(lines, home):
    """The words of each, as bash gives them to it."""
    wanted = r"everyrank |IMAGE=|PLATFORM="
    script = "\n".join(line for line in lines if re.match(wanted, line))
    printing = r"""everyrank() { printf '%s\0' "$@"; echo; }; """
    env = {**ANSWERS, "HOME": str(home), "PATH": os.defpath}
    output = subprocess.check_output(["bash", "-euc", printing + script], env=env, text=True)
    return [line.split("\0")[:-1] for line in output.splitlines()]


@pytest.mark.parametrize(
    ("name", "platform", "rehearse"),
    [
        *((*page, False) for page in PAGES),
        pytest.param("own-code", None, True, marks=pytest.mark.full),
    ],
)
def test_every_everyrank_command_runs(name, platform, rehearse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/id_ed25519.pub").write_text(KEY)
    for script in ("train.py", "fsdp.py"):
        shutil.copy(TEMPLATE, script)
    commands = everyrank_commands(shell_lines(name, platform), home=tmp_path)
    assert any(verb == "run" for verb, *_ in commands)
    for verb, program, *flags in commands:
        if verb == "copy":
            cli.copy(catalog.find(program), Path(*flags))
        elif program in harness.NAMES:
            flags = [flag.replace("/shared/jobs", "jobs") for flag in flags]
            page = (harness.run if rehearse else harness.write_job)(program, Path("out"), *flags)
            assert harness.record(page.run.out)["status"] == "passed"
        elif rehearse:
            status, output = processes.python("-m", "everyrank", verb, program, *flags)
            assert status == 0, output


#: They note their words. Those that reach the shared disk run their command on a folder here.
TOOLS = """
for tool in aws gcloud helm eksctl kind; do eval "$tool() { echo $tool \\$* >>called; }"; done
on_the_disk() { eval "$(sed -E 's#-C /(fsx|shared)#-C disk#' <<<"$1")"; }
ssh() { on_the_disk "$2"; }
kubectl() {
  if [[ $1 != exec ]]; then echo kubectl "$@" >>called; return; fi
  on_the_disk "$(printf '%q ' "${@:4}")"
}
"""


@pytest.mark.parametrize("can_fetch", [True, False])
@pytest.mark.parametrize(
    ("name", "platform", "deletions"),
    [
        ("hyperpod_slinky", None, ["delete namespace", "delete-stack"]),
        ("kuberay", "gke", ["storage.yaml", "clusters delete"]),
        ("kuberay", "eks", ["storage.yaml", "delete-file-system", "delete cluster"]),
        ("kuberay", "kind", ["storage.yaml", "delete cluster"]),
    ],
)
def test_a_teardown_deletes_only_what_it_has_fetched(
    name, platform, deletions, can_fetch, tmp_path
):
    results = {"a/model.safetensors", "another job/model.safetensors", "b.program/out/ckpt.pt"}
    if can_fetch:
        project(tmp_path / "disk", dict.fromkeys([*results, "a.work/cache/tokens.bin"], ""))
    lines = shell_lines(name, platform)
    script = "\n".join([TOOLS, "TARGET=none", *lines[lines.index("FETCHED=") :]])
    processes.finished("bash", "-c", script, cwd=tmp_path)
    called = (tmp_path / "called").read_text() if (tmp_path / "called").exists() else ""
    assert [words in called for words in deletions] == [can_fetch] * len(deletions)
    (folder,) = tmp_path.glob("from-*")
    fetched = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert fetched == (results if can_fetch else set())
