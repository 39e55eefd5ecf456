"""Under ``verify`` a script saves, loads and tidies up as it likes, and the user's files stay."""

import json
import os

import pytest
import torch

from benchmarks.verify.case import Case, in_loop
from everyrank.tools.recording.arithmetic import Mode
from everyrank.tools.recording.script import Recording
from everyrank.tools.verify.script import cli
from everyrank.tools.verify.script.running import Script
from tests.guard.twins import project, snapshot
from tests.verify import samples
from tests.verify.samples import full

#: After its second step, each rank checks what it and the others have done to the files.
SAVES = """
import pathlib, shutil, safetensors.torch, torch.distributed.checkpoint as dcp

assert open("last.pt").read() == "the real last.pt\\n", "it sees an earlier run's save"
assert sorted(os.listdir("out")) == ["step-1", "step-2"]
saving_group = dist.new_group()

def log_from_worker(_):
    with open("log.txt", "a") as file:
        file.write("a worker\\n")

def save_and_check():
    state = net.state_dict()
    list(DataLoader([0], num_workers=1, worker_init_fn=log_from_worker))
    dcp.save(state, checkpoint_id="out/step-2")
    dcp.async_save(state, checkpoint_id="out/step-3", process_group=saving_group).result()
    if rank == 0:
        torch.save(state, "last.tmp")
        os.replace("last.tmp", "last.pt")
        safetensors.torch.save_file(state, "data/train")
        shutil.rmtree("out/step-1")
    dist.barrier()
    loaded = [torch.load("best.pt", mmap=True), safetensors.torch.load_file("data/train")]
    for folder in ("latest", "out/step-3"):
        loaded.append({name: torch.zeros_like(tensor) for name, tensor in state.items()})
        dcp.load(loaded[-1], checkpoint_id=folder)
    assert all(torch.equal(each[name], state[name]) for each in loaded for name in state)
    assert sorted(os.listdir("out")) == ["step-2", "step-3"]
    assert open("log.txt").read().count("a worker") == world_size

step = 0"""
SAVING = Case(
    "",
    "ddp",
    {"step = 0": SAVES, "step += 1": in_loop("step += 1", "step != 2 or save_and_check()")},
)

#: Each keeps its newest checkpoint or two, and so deletes one of the user's.
TRAINER = {
    "tempfile.gettempdir()": "'out'",
    'save_strategy="no",': "save_steps=1, save_total_limit=2,",
    'report_to="none"': 'report_to="tensorboard"',
    "transformers.Trainer(model, settings, train_dataset=texts, data_collator=collate).train()": """
import os
class Reload(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        torch.distributed.barrier()
        with torch.random.fork_rng():
            saved = type(model).from_pretrained(f"out/checkpoint-{state.global_step}")
        assert torch.equal(saved.lm_head.weight, model.lm_head.weight.to(saved.dtype))
        assert state.global_step < 3 or not os.path.exists("out/checkpoint-0")
transformers.Trainer(model, settings, collate, texts, callbacks=[Reload]).train()""",
}
LIGHTNING = {
    "logger=False": "logger=lightning.pytorch.loggers.CSVLogger('.', 'out', version='step-1')",
    "enable_checkpointing=False": "callbacks=lightning.pytorch.callbacks.ModelCheckpoint("
    "'.', save_last=True, every_n_train_steps=1, enable_version_counter=False)",
}
ACCELERATE = {
    "set_seed(0)": """set_seed(0)
accelerator.project_configuration.set_directories("out")
accelerator.project_configuration.automatic_checkpoint_naming = True
accelerator.project_configuration.total_limit = 1
accelerator.project_configuration.iteration = 1""",
    "            optimizer.zero_grad()": """            optimizer.zero_grad()
        if accelerator.sync_gradients:
            accelerator.wait_for_everyone()
            accelerator.save_state()""",
}


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(project(tmp_path))
    return tmp_path


def verify_unchanged(case, folder, capsys):
    """The note on the files, from a run whose ranks equal one process."""
    script = case.write(folder)
    before = snapshot(folder)
    status = cli.main(["--device=cpu", "--json", "--reference=--batch-size 16", str(script)])
    report = json.loads(capsys.readouterr().out)
    assert snapshot(folder) == before
    assert (status, report["verdict"]) == (0, "equal"), report
    return report["notes"][-1]


def test_each_run_reads_back_its_own_saves_and_the_report_names_them(mine, capsys):
    assert verify_unchanged(SAVING, mine, capsys) == (
        "Its writes were kept from your files. It would have changed data/train, last.pt, "
        "log.txt; deleted out/step-1; created out/step-2/.metadata, out/step-2/__0_0.distcp, "
        "out/step-2/__1_0.distcp, out/step-3."
    )


@full
def test_what_each_run_saved_is_kept_with_its_writers(mine, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    argv = [str(SAVING.write(mine))]
    script = Script(argv, ["--batch-size", "16"], 2, Recording(3), "cpu", 60, False, scratch)
    script.ranks(Mode())
    script.reference(Mode())
    ranks, alone = (changes.saved for changes in script.changes)
    writers = {
        name: set(ranks[mine / name].ranks)
        for name in ("last.pt", "log.txt", "out/step-3/__1_0.distcp")
    }
    assert writers == {"last.pt": {0}, "log.txt": {0, 1}, "out/step-3/__1_0.distcp": {1}}
    states = [torch.load(saved[mine / "last.pt"].copy) for saved in (ranks, alone)]
    torch.testing.assert_close(*states)


@full
@pytest.mark.rotates(1)
@pytest.mark.parametrize(
    ("script", "edits", "note"),
    [
        ("with_trainer", TRAINER, "deleted out/checkpoint-0"),
        ("with_lightning", LIGHTNING, "changed last.ckpt"),
        ("with_accelerate", ACCELERATE, "deleted out/checkpoints/checkpoint_0"),
    ],
    ids=["Trainer", "Lightning", "Accelerate"],
)
def test_a_framework_replaces_its_checkpoints(script, edits, note, mine, capsys):
    for name in ("checkpoint-0", "checkpoint-5"):
        (mine / "out" / name).mkdir()
        (mine / "out" / name / "model.safetensors").write_text("real")
        os.utime(mine / "out" / name, (0, 0))
    (mine / "last.ckpt").write_text("real")
    if script == "with_accelerate":
        (mine / "out/checkpoints/checkpoint_0").mkdir(parents=True)
    assert note in verify_unchanged(Case("", script, edits), mine, capsys)


def test_the_function_guards_the_files_too(mine):
    def loss(model, batch):
        torch.save(batch, name := f"out/step-{int(os.environ['RANK']) + 1}/weights")
        return samples.entropy(model, torch.load(name))

    before = snapshot(mine)
    assert samples.judged(loss=loss).verdict == "equal"
    assert snapshot(mine) == before
