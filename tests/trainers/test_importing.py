"""A trainer as a library: importing it runs nothing, and ``main`` takes a config."""

import dataclasses
import json

import pytest

from everyrank import catalog
from tests import harness, processes

TRAINERS = [program.name for program in catalog.programs() if program.is_trainer]
IMPORT_ALL = """
import sys
import psutil
from everyrank import catalog

hook = sys.excepthook
for name in sys.argv[1:]:
    with catalog.find(name).importable():
        import main
assert (sys.excepthook, psutil.Process().children()) == (hook, [])
"""


@pytest.mark.full
def test_an_import_reads_no_flag_starts_no_process_and_writes_nothing(tmp_path):
    assert len(TRAINERS) >= 3
    assert processes.python("-c", IMPORT_ALL, *TRAINERS, cwd=tmp_path) == (0, "")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", TRAINERS)
def test_a_config_is_frozen_and_each_preset_is_what_its_flag_gives(name):
    settings = harness.sibling(name, "settings")
    for preset, config in settings.PRESETS.items():
        assert settings.parse(["--preset", preset]) == config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.lr = 1


def test_main_takes_a_config_and_a_callback(tmp_path):
    def note(folder, line):
        (tmp_path / f"{folder.name}.json").write_text(json.dumps(line))

    with harness.inside(catalog.find("language_model")):
        import main

        config = main.settings.smoke_run(main.settings.DEMO, can_shard=False)
        config = dataclasses.replace(config, steps=3, checkpoint_every=2, device="cpu", nproc=1)
        for out in ("first", "second"):  # the first leaves nothing behind in this process
            run = main.main(dataclasses.replace(config, out=tmp_path / out), on_checkpoint=note)
    assert run.metrics["val_loss"] == harness.record(tmp_path / "first")["metrics"]["val_loss"]
    lines = [json.loads(path.read_bytes()) for path in sorted(tmp_path.glob("step-*.json"))]
    assert [line["step"] for line in lines] == [2, 3]
