"""Small scripts, and running the command on them in this process, which keeps its fork servers."""

import io
import json
import textwrap
from contextlib import redirect_stdout

from everyrank.tools.simulate import cli

START = """
import os, sys
import torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
def mlp(width=1024, layers=4):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
"""
DDP = "model = nn.parallel.DistributedDataParallel(mlp().cuda())"
BATCH = 'torch.randn(512, 1024, device="cuda")'


def script(setup=DDP, each_step="", batch=BATCH, start=START):
    loop = f"""
optimizer = torch.optim.AdamW(model.parameters())
for step in range(10):
    loss = model({batch}).square().mean()
    loss.backward()
{textwrap.indent(textwrap.dedent(each_step), "    ")}
    optimizer.step()
    optimizer.zero_grad()
"""
    return start + textwrap.dedent(setup) + loop


def line_of(source, text):
    (number,) = (n for n, line in enumerate(source.splitlines(), 1) if text in line)
    return f"train.py:{number}"


def run(folder, source, *options, flags=()):
    """The exit status, and what it printed."""
    (path := folder / "train.py").write_text(source)
    with redirect_stdout(io.StringIO()) as printed:
        status = cli.main(list(map(str, [*options, path, *flags])))
    return status, printed.getvalue()


def simulate(folder, source, *options, flags=()):
    status, printed = run(folder, source, "--json", *options, flags=flags)
    report = json.loads(printed)
    assert status == (report["verdict"] != "fits")
    return report


def fitting(folder, source, *options, flags=()):
    report = simulate(folder, source, *options, flags=flags)
    assert report["verdict"] == "fits", report["evidence"]
    return report
