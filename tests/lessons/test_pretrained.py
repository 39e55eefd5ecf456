import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh

from everyrank import catalog
from tests import harness, processes
from tests.finetune.models import SMOLLM2
from tests.harness import Break, Lesson

LOGITS, TRAINED = "with the buffers, the logits match", "trained weights match one process"
LESSON = Lesson(
    world_sizes=(2, 1, 3, 4),
    quick=("--steps", "1"),
    breaks=(
        Break(
            "the buffers are not copied back",
            "        model.get_buffer(name).copy_(buffer)\n\n\n",
            "        model.get_buffer(name).zero_()\n\n\n",
            (LOGITS, TRAINED, "the export gives the same logits"),
        ),
        Break(
            "the last weight is not read",
            "dcp.load(stored_tensors(model), storage_reader=reader)",
            "dcp.load(dict([*model.named_parameters()][:-1]), storage_reader=reader)",
            ("trap: the weights are exact", LOGITS),
        ),
        Break(
            "no trap",
            '    found |= {"trap weights"',
            '    trapped = load_whole(folder)\n    found |= {"trap weights"',
            ("trap: the logits are off by",),
        ),
        Break(
            "copies in place of shards",
            "(dist.get_world_size(),))",
            '(dist.get_world_size(), 1), mesh_dim_names=("copies", "shards"))',
            ("a rank holds this part of the weights",),
        ),
        Break("no learning rate", "lr=0.01", "lr=0.0", ("the weights moved",)),
        Break("one local batch for all", "rank::world_size", "0::world_size", (TRAINED,)),
        Break(
            "an export of rounded weights",
            "whole.cpu()",
            "whole.cpu().bfloat16()",
            ("the export gives the same logits",),
        ),
    ),
)


@pytest.mark.full
def test_a_published_model(tmp_path):
    """It takes much of a runner's memory, so its processes give back at once what they free."""
    env = processes.ENV | {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
    flags = ("--model", SMOLLM2, "--steps", 1, "--device", "cpu", "--out", tmp_path)
    status, output = processes.python(catalog.find("pretrained").main, *flags, env=env)
    assert status == 0, output
    assert harness.record(tmp_path)["status"] == "passed"


@pytest.mark.full
def test_the_mistakes_under_what_goes_wrong_do_what_the_page_says(tmp_path):
    page = harness.definitions("pretrained", tmp_path / "out")
    page.transformers = __import__("transformers")
    folder, skeleton = page.small_checkpoint(tmp_path / "model"), page.sharded_skeleton

    def mistakes():
        dist.init_process_group("gloo")
        model = skeleton(folder, init_device_mesh("cpu", (2,)))
        with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor; no data!"):
            model.to("cpu")
        state, reader = model.to_empty(device="cpu").state_dict(), dcp.HuggingFaceStorageReader
        with pytest.raises(BaseException, match="Missing key in checkpoint state_dict: lm_head"):
            dcp.load(state, storage_reader=reader(str(folder)))
        dist.destroy_process_group()

    page.run.launch(mistakes)


@pytest.mark.full
def test_a_persistent_buffer_is_loaded_and_exported(tmp_path):
    page = harness.definitions("pretrained", tmp_path / "out")
    page.transformers = __import__("transformers")
    folder, skeleton = page.small_checkpoint(tmp_path / "model"), page.sharded_skeleton
    load_everything, export, bias = page.load_everything, page.export, torch.tensor([1.0, 2.0])
    file = folder / "model.safetensors"
    save_file({**load_file(file), "router_bias": bias}, file, metadata={"format": "pt"})

    def load_and_export():
        dist.init_process_group("gloo")
        model = skeleton(folder, init_device_mesh("cpu", (2,)))
        model.register_buffer("router_bias", torch.zeros(2))
        load_everything(model, folder)
        export(model, tmp_path / "exported")
        dist.destroy_process_group()

    page.run.launch(load_and_export)
    files = map(load_file, (tmp_path / "exported").glob("*.safetensors"))
    assert [file["router_bias"].tolist() for file in files if "router_bias" in file] == [[1, 2]]
