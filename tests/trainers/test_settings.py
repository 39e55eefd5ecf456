"""A setting is declared once, as a field, and its flag follows from it."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from everyrank import BadInput, training
from everyrank.training import setting


@dataclass(frozen=True, kw_only=True)
class Config(training.Config):
    beta: float = setting(0.1, "the weight of the reference", limits=(0, 1), heading="preferences")
    max_pairs: int | None = setting(None)
    template: Path | None = setting(None)
    loss: str = setting("sigmoid", choices=["sigmoid", "hinge"])
    cached: bool = setting(True)
    lr: float = 1e-6
    keep: int = setting(5, limits=(5, 9))


DEMO = Config(steps=4, batch=6, warmup=0, decay=0.0, checkpoint_every=2)
PRESETS = {"demo": DEMO, "gpu": replace(DEMO, preset="gpu", batch=64, beta=0.5)}


def parse(flags):
    return training.parse_config(flags.split(), "mine", PRESETS, "pairs")


def test_each_flag_is_read_as_its_field_and_overrides_the_preset():
    assert parse("") == DEMO
    assert parse("--beta 1 --preset GPU") == replace(PRESETS["gpu"], beta=1.0)
    config = parse("--max-pairs 7 --template ~/t --loss Hinge --no-cached --tracker=TensorBoard")
    assert (config.max_pairs, config.template) == (7, Path.home() / "t")
    assert (config.loss, config.cached, config.trackers) == ("hinge", False, ["tensorboard"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--beta nan", "--beta: must be from 0 to 1, not nan"),
        ("--max-pairs 0", "--max-pairs: must be from 1 to 1,048,576, not 0"),
        ("--max-pairs 1.5", "invalid int value"),
        ("--loss square", "invalid choice"),
        ("--template=", "the path is empty"),
        ("--lr -1", "--lr: must be from 0 to"),  # a new default keeps the flag of the base
        ("--keep 4", "--keep: must be from 5 to 9"),  # and a new setting replaces it
    ],
)
def test_a_bad_value_is_refused_by_its_flag(flags, message):
    with pytest.raises(BadInput, match=message):
        parse(flags)


def test_help_has_the_trainers_own_flags_first(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    text = " ".join(capsys.readouterr().out.split())
    assert text.index("preferences: --beta X the weight of the reference") < text.index(
        "training ("
    )
