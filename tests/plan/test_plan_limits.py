"""What rules a job out beside its GPUs' share of the state: CPU memory, and gathered blocks."""

import re
from dataclasses import replace

import pytest

from everyrank import plan
from everyrank.plan import request, search
from everyrank.plan.shapes import numel
from everyrank.plan.state import Counts

ONE_4090 = ("--gpu", "RTX-4090", "--gpus", 1)


def printed(capsys, *argv):
    plan.main(list(map(str, argv)))
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("model", ["gpt-oss-120b", "117B"])
def test_offloading_does_not_make_a_huge_model_fit_a_small_machine(model, report):
    assert not report(model, *ONE_4090, "--offload")["state_fits"]
    # Its gradients stay on the GPU until the backward pass ends, however large the node.
    assert not report(model, *ONE_4090, "--offload", "--host-memory", 5000)["state_fits"]
    frozen = (model, *ONE_4090, "--offload", "--lora", 16)  # 234 GB of weights
    fits = [report(*frozen, "--host-memory", gb)["state_fits"] for gb in (256, 300)]
    assert (report(*frozen)["state_fits"], fits) == (False, [False, True])


def test_no_number_of_gpus_shrinks_a_gathered_block(report, capsys):
    found = report("deepseek-v3", "--gpus", 4096)
    assert found["zero_state_bytes"][3] < 3e9
    assert (found["state_fits"], found["least_gpus"]) == (False, None)
    assert "No number of these GPUs" in printed(capsys, "deepseek-v3", "--gpus", 4096)
    flags = ("--lora", 16, "--offload", "--host-memory", 5000)  # one block is 23 GB
    assert not report("deepseek-v3", *ONE_4090, *flags)["state_fits"]


@pytest.mark.parametrize("flags", [(), ("--lora", 8), ("--offload", "--host-memory", 9000)])
def test_the_least_gpus_are_the_first_that_are_not_ruled_out(flags, report):
    least = report("gpt-oss-120b", *flags)["least_gpus"]
    verdicts = [report("gpt-oss-120b", *flags, "--gpus", n) for n in (least - 1, least)]
    assert [found["state_fits"] for found in verdicts] == [False, True]


def test_the_state_alone_is_never_said_to_fit(capsys):
    text = printed(capsys, "gpt-oss-20b")
    assert "Not ruled out" in text
    assert not re.search(r"\bfits?\b", text)


@pytest.mark.parametrize("name", ["llama3-70b", "qwen3-30b-a3b"])
@pytest.mark.parametrize("gpus", [1, 8, 64])
@pytest.mark.parametrize("lora", [0, 1])
@pytest.mark.parametrize("offload", [False, True])
def test_the_state_alone_is_close_to_a_layout_with_no_activations(name, gpus, lora, offload):
    """The layouts' own figures are held against PyTorch's memory tracker."""
    job = replace(plan.find_job(name), batch=gpus, context=1, precision="bf16")
    job, model = replace(job, lora=lora, offload=offload), job.model
    least = plan.memory(job, search.closest(job, plan.cluster("H100", gpus))).total
    counts = Counts(model.parameters, 0, numel(model.block()), numel(model.root()))
    given = {"gpu": "H100", "gpus": gpus, "lora": lora, "offload": offload}
    assert request.for_count(counts, [], given)["gpu_bytes"] == pytest.approx(least, rel=0.15)


def test_an_offloaded_layout_must_fit_the_cpu_memory_of_a_node(report, capsys):
    flags = ("llama3-70b", *ONE_4090, "--lora", 16, "--offload")
    found = report(*flags)
    assert (found["layouts"], found["cluster"]["host_memory"]) == ([], 48)
    assert "each node needs 167.6 GB of CPU memory" in printed(capsys, *flags)
    # A larger GPU is no remedy: it would bring no more CPU memory.
    assert {"host_memory": 187} in found["would_fit"]
    assert not any("gpu" in change for change in found["would_fit"])
    assert not report(*flags, "--host-memory", 186)["layouts"]
    assert report(*flags, "--host-memory", 187)["layouts"]


def test_pinned_tensors_are_rounded_up_to_powers_of_two(report):
    flags = ("--lora", 1, "--offload", "--host-memory", 999)
    (row,) = report("llama2-7b", *ONE_4090, *flags)["layouts"]
    block = 4 * 2**25 + 3 * 2**27  # each of the MLP's three matrices has 86 MiB, and takes 128
    loading = 2 * 4 * 202_383_360
    assert row["host_bytes_per_node"] == pytest.approx(32 * block + 2 * 2**28 + loading, rel=0.01)


def test_the_remedy_names_the_cpu_memory_of_each_node_and_not_of_all(report):
    flags = ("llama3-70b", "--gpu", "A100-40GB", "--gpus", 32)
    (change,) = (change for change in report(*flags)["would_fit"] if "offload" in change)
    (row,) = report(*flags, "--offload", "--host-memory", change["host_memory"])["layouts"]
    assert row["offloaded_bytes_per_node"] == pytest.approx(16 * 70.55e9 / 4, rel=1e-3)
    assert 0.9 * (change["host_memory"] - 1) < row["host_bytes_per_node"]
    assert {"offload": True} in report(*flags, "--host-memory", 2000)["would_fit"]


def test_loading_needs_cpu_memory_on_every_rank_without_offloading(report):
    flags = ("mixtral-8x7b", "--lora", 16)  # 8 ranks each stack a block of 5.8 GB in float32
    assert not report(*flags, "--host-memory", 64)["layouts"]
    assert report(*flags, "--host-memory", 128)["layouts"]
