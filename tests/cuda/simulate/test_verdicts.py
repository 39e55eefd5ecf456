"""Does it start, does it fit, and does it hang?"""

import json

import pytest

from everyrank import BadInput
from everyrank.diagnose import traces
from tests import processes
from tests.cuda.simulate.scripts import DDP, START, fitting, line_of, run, script, simulate

pytestmark = pytest.mark.cuda
WEIGHTS = 4 * 1024 * 1024 * 4


def test_the_command_reports_on_1024_gpus_and_changes_no_file(tmp_path):
    source = script(each_step='print(loss.item()); open("log.txt", "w").write("new")')
    (tmp_path / "train.py").write_text(source)
    (tmp_path / "log.txt").write_text("mine")
    command = ("-m", "everyrank", "simulate", "--gpus", 1024, "--trace", "trace.json", "train.py")
    status, output = processes.python(*command, cwd=tmp_path)
    assert status == 0, output
    output = " ".join(output.split())
    assert "FITS" in output and "ranks 0, 8, 1023 of 1,024" in output
    assert f"1 time {line_of(source, 'loss.item()')}" in output
    assert f"placeholders at {line_of(source, 'loss.item()')}" in output
    assert (
        "such times were off by a median of" in output and "It would have changed log.txt" in output
    )
    assert (tmp_path / "log.txt").read_text() == "mine"
    trace = traces.read(tmp_path / "trace.json")
    assert (trace.world_size, list(trace.steps)) == (1024, [2, 3])
    assert 0 < trace.steps[3].communication < trace.steps[3].step


def test_ddps_memory_traffic_and_time_add_up(tmp_path):
    report = fitting(tmp_path, script(), "--gpus", 16)
    parts = report["bytes_by_purpose"]
    assert (parts["weights"], parts["gradients"]) == (WEIGHTS, WEIGHTS)
    assert parts["optimizer state"] >= 2 * WEIGHTS and parts["buffers"] >= WEIGHTS
    assert sum(parts.values()) == pytest.approx(report["peak_allocated_bytes"], rel=0.01)
    assert report["bytes_sent"] == 2 * 15 / 16 * WEIGHTS
    assert sum(report["seconds_by_cause"].values()) == pytest.approx(report["seconds_per_step"])
    assert report["host_waits"] == {}
    slow = fitting(tmp_path, script(), "--gpus", 16, "--network", 1)
    exposed = slow["seconds_by_cause"]["exposed communication"]
    assert exposed > report["bytes_sent"] * 8 / 1e9 > 10 * report["seconds_per_step"]


def test_a_failure_on_one_rank_has_its_own_traceback(tmp_path):
    source = script(f'assert rank < 8, "one node only"\n{DDP}')
    report = simulate(tmp_path, source, "--gpus", 64)
    assert (report["verdict"], report["rank"]) == ("fails", 8)
    assert report["evidence"].endswith("AssertionError: one node only")
    assert "everyrank" not in report["evidence"].replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (script().replace("torch.cuda.set_device", "int"), "Duplicate GPU detected"),
        (script(batch="torch.randn(512, 1024)"), "same device"),
        (script(batch='torch.randn(512, 999, device="cuda")'), "999"),
        (script("model = nn.Embedding(9, 999).cuda()", batch="torch.tensor([9]).cuda()"), "row 9"),
    ],
    ids=["no set_device", "a batch on the CPU", "a wrong shape", "a token past the vocabulary"],
)
def test_what_a_real_gpu_refuses_fails(source, words, tmp_path):
    source = source.replace(DDP, "model = mlp().cuda()") if words == "same device" else source
    report = simulate(tmp_path, source)
    assert report["verdict"] == "fails" and words in report["evidence"]


def test_out_of_memory_has_torchs_error_and_a_smaller_batch_that_was_tried(tmp_path):
    source = script(batch='torch.randn(int(sys.argv[2]), 2**17, 1024, device="cuda")')
    status, printed = run(tmp_path, source, "--gpus", 2, "--gpu", "L4", flags=["--batch-size", 16])
    assert status == 1 and "OUT OF MEMORY: rank 0 fills its 22.0 GiB" in printed
    assert "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB" in printed
    assert "--batch-size 4: fits" in printed and "--batch-size 8" not in printed


def test_expandable_segments_that_the_script_sets_close_the_allocators_gaps(tmp_path):
    grow = 'for size in range(1, 9): torch.empty(size * 2**30, dtype=torch.uint8, device="cuda")'
    setting = 'import os; os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"'
    source = script(f"{grow}\n{DDP}")
    assert fitting(tmp_path, source, "--gpus", 1)["peak_reserved_bytes"] >= 36 * 2**30
    assert fitting(tmp_path, setting + source, "--gpus", 1)["peak_reserved_bytes"] < 9 * 2**30


HANGS = {
    "a collective on rank 0 alone": (
        "if rank == 0: dist.all_reduce(loss.detach())",
        ["Rank 0 calls all_reduce of 1 × float32", "Rank 15 calls broadcast"],
    ),
    "a barrier on each node's first rank": (
        'if os.environ["LOCAL_RANK"] == "0": dist.barrier()',
        ["Rank 0 calls barrier", "Rank 15 calls broadcast"],
    ),
    "a rank that runs out of data": (
        "if step == 1 and rank == 15: sys.exit()",
        ["Rank 0 waits in", "Rank 15 has ended"],
    ),
    "both send first": (
        "big = torch.ones(2**20).cuda(); dist.send(big, rank ^ 1); dist.recv(big, rank ^ 1)",
        ["Rank 0 waits in send", "Rank 1 waits in send"],
    ),
}


@pytest.mark.parametrize(("fault", "sentences"), HANGS.values(), ids=HANGS)
def test_a_hang_names_both_ranks_and_the_line(fault, sentences, tmp_path):
    source = script(each_step=fault)
    report = simulate(tmp_path, source, "--gpus", 2 if "send" in fault else 16)
    assert report["verdict"] == "hangs"
    assert all(sentence in report["evidence"] for sentence in sentences), report["evidence"]
    assert line_of(source, "loss.backward()" if "exit" in fault else fault) in report["evidence"]


def test_ranks_that_wait_on_different_groups_hang(tmp_path):
    setup = f"{DDP}\ngroups = [dist.new_group(), dist.new_group()]"
    fault = "for group in groups[:: 1 if rank else -1]: dist.barrier(group)"
    report = simulate(tmp_path, script(setup, fault), "--gpus", 2)
    assert report["verdict"] == "hangs" and report["evidence"].count("waits in barrier") == 2


def test_small_values_cross_between_ranks_as_in_a_real_job(tmp_path):
    setup = f"""
{DDP}
gloo = dist.new_group(backend="gloo")
for group in (None, gloo):
    names = [f"run of rank {{rank}}"]
    dist.broadcast_object_list(names, group=group)
    assert names == ["run of rank 0"]
    everyone = [None] * world
    dist.all_gather_object(everyone, {{"rank": rank}}, group=group)
    assert everyone[0] == {{"rank": 0}} and everyone[rank] == {{"rank": rank}} and all(everyone)
labels = (torch.arange(5000).cuda() % 5 != 0).float().sum().long()
dist.all_reduce(labels)
assert labels.item() == 4000 * world
if rank == 0:
    open("made by rank 0", "w").close()
dist.barrier()
assert os.path.exists("made by rank 0")
"""
    report = fitting(tmp_path, script(setup), "--gpus", 256)
    assert not [note for note in report["notes"] if "placeholders" in note]


def test_a_script_that_guards_against_nan_and_scales_its_loss_goes_on(tmp_path):
    source = f"""{START}{DDP}
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
while True:
    with torch.autocast("cuda", torch.float16):
        output = model(torch.randn(512, 1024).cuda())
    loss = output.float().square().mean()
    assert torch.isfinite(loss) and output.isfinite().all() and not output.isnan().any()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
    report = fitting(tmp_path, source, "--gpus", 2, "--gpu", "T4")
    assert report["steps"] == 3 and report["time_error"] is None
    assert line_of(source, "assert") in " ".join(report["notes"])


def test_a_model_built_on_the_cpu_may_be_larger_than_this_machine(tmp_path):
    setup = """
    from torch.distributed.fsdp import fully_shard
    model = mlp(32768, 64)
    for layer in (*model, model):
        fully_shard(layer)
    """
    report = fitting(tmp_path, script(setup, batch="torch.ones(8, 32768).cuda()"), "--gpus", 64)
    assert report["bytes_by_purpose"]["weights"] == 256 * 2**30 / 64
    assert report["host_bytes_per_node"] == pytest.approx(8 * 256 * 2**30, rel=0.01)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (f"{START}import time; time.sleep(99)", "took no optimizer step in 5 s"),
        ("print('hello')", "no work on a GPU.*\n*.*\nhello"),
        ("import argparse; argparse.ArgumentParser().error('no such')", "refused its flags"),
        ("import torch; torch.multiprocessing.spawn(print)", "starts its own ranks"),
    ],
    ids=["a wait", "no GPU", "bad flags", "spawn"],
)
def test_what_shows_nothing_of_the_real_job_gets_no_verdict(source, words, tmp_path):
    with pytest.raises(BadInput, match=words):
        run(tmp_path, source, "--gpus", 1, "--timeout", 5 if "sleep" in source else 300)


@pytest.mark.full
def test_a_script_may_import_triton_but_not_launch_its_kernels(tmp_path):
    setup = f"import triton\n@triton.jit\ndef nothing(x):\n    pass\n{DDP}"
    fitting(tmp_path, script(setup), "--gpus", 1)
    with pytest.raises(BadInput, match="launches the Triton kernel nothing"):
        run(tmp_path, script(setup, "nothing[(1,)](loss)"), "--gpus", 1)


def test_a_trace_replaces_only_an_earlier_one(tmp_path):
    trace = tmp_path / "trace.json"
    for _ in range(2):
        fitting(tmp_path, script(), "--gpus", 1, "--trace", trace)
    trace.write_text(json.dumps({"traceEvents": []}))
    with pytest.raises(BadInput, match="is no trace that simulate wrote"):
        run(tmp_path, script(), "--trace", trace)
