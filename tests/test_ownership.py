"""A program replaces or deletes only the files that its own record names."""

import json
import os

import pytest

import everyrank
from everyrank import BadInput, plots
from everyrank.runtime.ownership import RECORD, OwnFiles


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def start(out, program="small", **options):
    return everyrank.start(program, argv=["--out", str(out), "--device", "cpu"], **options)


def finish(run):
    run.check("it ran", 1, equals=1)
    run.finish()


def test_a_group_replaces_its_own_files_and_leaves_those_between_them(tmp_path):
    out = tmp_path / "out"
    files = OwnFiles(out, "small")
    files.move_in(write(tmp_path / "1", {"a/old": "1", "b/old": "1", "both": "1"}), "export")
    write(out, {"a/notes": "mine"})
    files.move_in(write(tmp_path / "2", {"both": "2", "new": "2"}), "export")
    assert contents(out) == {"a/notes": "mine", "both": "2", "new": "2"}
    assert not (out / "b").exists()
    files.move_in(tmp_path / "nothing", "export")
    assert contents(out) == {"a/notes": "mine"}


@pytest.mark.parametrize("theirs", ["z", "z/inside", "folder"])
def test_nothing_moves_in_if_one_file_is_in_the_way(theirs, tmp_path):
    out = write(tmp_path / "out", {theirs: "mine"})
    staging = write(tmp_path / "staging", {"a": "", "folder/b": "", "z": ""})
    with pytest.raises(BadInput, match=f"out/{theirs.partition('/')[0]} exists"):
        OwnFiles(out, "small").move_in(staging, "export")
    assert contents(out) == {theirs: "mine"}


def test_a_link_that_leads_nowhere_is_in_the_way(tmp_path):
    (tmp_path / "model").symlink_to("elsewhere")
    with pytest.raises(BadInput, match="model exists"):
        OwnFiles(tmp_path, "small").reserve(["model"])


@pytest.mark.parametrize("name", ["run.json", "logs/rank1.log", "logs/launcher.log", "model.pt"])
def test_a_first_run_is_refused_by_the_file_that_it_would_replace(name, tmp_path):
    write(tmp_path, {name: "{}"})
    with pytest.raises(BadInput, match=f"{name} exists, and small did not write it"):
        start(tmp_path, writes=["model.pt"])
    assert contents(tmp_path) == {name: "{}"}


def test_a_second_run_replaces_its_own_files_and_another_program_does_not(tmp_path):
    write(tmp_path, {"notes.txt": "mine", "logs/job.log": "mine", "loss.svg": "mine"})
    for text in ("first", "second"):
        run = start(tmp_path, writes=["model.pt"])
        run.show(plots.subplots()[0], "loss", "Nothing.")
        (tmp_path / "model.pt").write_text(text)
        finish(run)
    found = contents(tmp_path)
    assert json.loads(found.pop("run.json"))["figures"][0]["file"] == "loss-2.svg"
    assert "<svg" in found.pop("loss-2.svg")
    assert found.pop("model.pt") == "second"
    assert found == dict.fromkeys(["notes.txt", "logs/job.log", "loss.svg"], "mine")
    with pytest.raises(BadInput, match="other did not write it"):
        start(tmp_path, "other")


def test_a_name_that_the_run_never_wrote_is_not_its_own(tmp_path):
    finish(start(tmp_path, writes=["model.pt"]))
    write(tmp_path, {"model.pt": "mine"})
    with pytest.raises(BadInput, match=r"model\.pt exists"):
        start(tmp_path, writes=["model.pt"])


def test_a_folder_that_has_only_the_programs_run_json_is_run_in_again(tmp_path):
    write(tmp_path, {"run.json": '{"format": 1, "program": "small"}', "model.pt": "earlier"})
    finish(start(tmp_path, writes=["model.pt"]))
    assert "model.pt" in OwnFiles(tmp_path, "small").recorded()


def test_weights_get_the_mode_of_the_other_files(tmp_path):
    run = start(tmp_path, writes=["model.safetensors"])
    run.check("it ran", 1, equals=1)
    os.close(os.open(tmp_path / "model.safetensors", os.O_CREAT, 0o400))
    run.finish()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
