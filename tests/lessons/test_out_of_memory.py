import pytest

from everyrank import BadInput
from tests import harness
from tests.harness import Break, Lesson

MATCH = "every row's weights match one process"


def left(*names):
    return tuple(f"{name}: part of the peak left" for name in names)


LESSON = Lesson(
    world_sizes=(2, 4),
    breaks=(
        Break(
            "micro-batches add up, not averaged",
            "        (model(micro_batch) * len(micro_batch) / len(batch))",
            "        model(micro_batch)",
            (MATCH,),
        ),
        Break(
            "one micro-batch",
            "batch.tensor_split(num_micro_batches), start=1):\n        skip_sync",
            "[batch] * num_micro_batches, start=1):\n        skip_sync",
            left("micro-batches"),
        ),
        Break(
            "chunks that are all kept",
            "checkpoint(self.summed_loss, *chunk, use_reentrant=False)",
            "self.summed_loss(*chunk)",
            ("chunked loss: copies of the logits saved",),
        ),
        Break(
            "the checkpointed forward is never used",
            "        block.forward = partial(checkpoint, block.forward, **options)",
            "        partial(checkpoint, block.forward, **options)",
            left("selective recompute", "full recompute"),
        ),
        Break(
            "only the root is a unit",
            "(*model.body.layers.values(), model):\n        fully",
            "(model,):\n        fully",
            ("sharding: part of the others' state saved",),
        ),
        Break(
            "the loss is never chunked", "if not self.chunked:", "if True:", left("chunked loss")
        ),
        Break(
            "sharding comes a row late",
            '{"shard": True}),\n    ("offload", {',
            '{}),\n    ("offload", {"shard": True, ',
            (*left("sharding"), "it fits only with remedies"),
        ),
        Break("no learning rate", "lr=0.1", "lr=0.0", ("the weights moved",)),
    ),
)


def test_one_step_is_refused(tmp_path):
    with pytest.raises(BadInput, match="--steps must be 2 or more"):
        harness.run("out_of_memory", tmp_path, "--steps", 1)
