import importlib.util

import pytest

from everyrank import BadInput, max_difference
from tests import harness
from tests.harness import Break, Lesson


def match(*names):
    return tuple(f"{name} matches one process" for name in names)


LESSON = Lesson(
    world_sizes=(2, 4),
    breaks=(
        Break(
            "every rank reads all the data",
            "loader = DataLoader(examples, MICRO_BATCH, sampler=DistributedSampler(examples, "
            "shuffle=False))",
            "loader = DataLoader(examples, MICRO_BATCH)",
            (*match("PyTorch"), "each example is read by one rank"),
        ),
        Break(
            "the prepared schedule is too short",
            "run.steps * accelerator.num_processes",
            "run.steps",
            match("Accelerate"),
        ),
        Break(
            "the Trainer shuffles",
            '        train_sampling_strategy="sequential",\n',
            "",
            match("Trainer"),
        ),
        Break("a schedule in epochs", ', "interval": "step"}', "}", match("Lightning")),
        Break(
            "no learning rate",
            "16, 2, 8, 0.1",
            "16, 2, 8, 0.0",
            ("the weights moved", "clipping changes the weights"),
        ),
    ),
)


def edited(folder, edits):
    """One run with several edits, each of which must touch only one framework."""
    source = text = harness.source("frameworks")
    for old, new in edits.items():
        text = Break("", old, new, ()).apply(text)
    page = harness.run("frameworks", folder, broken=Break("", source, text, ()))
    return page, tuple(harness.failed_checks(harness.record(folder)))


def test_missing_packages_are_named_before_anything_starts(tmp_path, monkeypatch):
    find_spec, missing = importlib.util.find_spec, ("accelerate", "lightning")
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name in missing else find_spec(name, *rest),
    )
    with pytest.raises(BadInput, match=r"pip install accelerate lightning$"):
        harness.run("frameworks", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def weights_after(page, rates):
    model = page.WithLoss()
    for rate, batch in zip(rates, page.DataLoader(page.Examples(), page.GLOBAL_BATCH), strict=True):
        model.zero_grad()
        model(**batch)["loss"].backward()
        page.torch.optim.SGD(model.parameters(), rate).step()
    return list(model.parameters())


@pytest.mark.full
def test_each_trap_trains_at_the_rates_that_the_page_says(tmp_path):
    traps = {
        " * accelerator.num_processes)": ")",
        "labels: Tensor)": "labels: Tensor, **kwargs)",
        ', "interval": "step"}': "}",
    }
    rates = {
        "Accelerate": [0.1, 0.1 / 3, 0],
        "Trainer": [0.4, 0.8 / 3, 0.4 / 3],
        "Lightning": [0.1, 0.1, 0.1],
    }
    page, failed = edited(tmp_path, traps)
    assert failed == match(*rates)
    for name in rates:
        weights = page.results[0][name, "not clipped"]["weights"]
        assert max_difference(weights, weights_after(page, rates[name])) < 1e-10, name


@pytest.mark.full
def test_the_trainer_is_right_with_its_count_and_lightning_adds_a_sampler_that_shuffles(tmp_path):
    source = harness.source("frameworks")
    old = source[source.index("    def forward(") : source.index("class Examples")]
    new = """\
    def forward(self, input_ids, labels, **kwargs):
        logits, labels = self.llama(input_ids).flatten(0, 1), labels.flatten()
        total = F.cross_entropy(logits, labels, reduction="sum")
        return {"loss": total / kwargs.get("num_items_in_batch", len(labels))}


"""
    page, failed = edited(tmp_path, {old: new, ", sampler=in_order": ""})
    assert failed == match("Lightning")
    assert page.read["Lightning"][0] != sorted(page.read["Lightning"][0])
