import peft
import pytest
import transformers
from torch.utils.checkpoint import checkpoint

from tests import harness
from tests.harness import Break, Lesson

BY_HAND, PEFT = (f"{name}: the adapter matches one process" for name in ("by hand", "peft"))
LESSON = Lesson(
    world_sizes=(2, 4),
    quick=("--steps", "2"),
    breaks=(
        Break(
            "no scale in the forward pass",
            "self.base(x) + ALPHA / LORA_RANK * ",
            "self.base(x) + ",
            (PEFT, "the merged model gives the logits"),
        ),
        Break(
            "B is not zero",
            "weight.new_zeros(",
            "weight.new_ones(",
            ("it starts as the base model",),
        ),
        Break(
            "A is zero too",
            "a.shape[1] ** 0.5)",
            "torch.inf)",
            ("training changed the logits",),
        ),
        Break("one local batch for all", "rank::world_size", "0::world_size", (BY_HAND, PEFT)),
        Break(
            "a frozen weight is decayed",
            "        optimizer.step()\n",
            "        optimizer.step()\n        next(model.parameters()).data.mul_(0.99)\n",
            ("the base is unchanged",),
        ),
        Break(
            "the base gets gradients",
            "    with Traffic() as traffic:\n"
            "        optimizer = train(model, dist.get_rank(), dist.get_world_size())\n",
            "    with Traffic() as traffic:\n"
            "        optimizer = train(model, dist.get_rank(), dist.get_world_size())\n"
            "        train(shard(base_model()))\n",
            ("only the adapter's gradients are sent",),
        ),
        Break(
            "merged without the scale",
            "self.base.weight + ALPHA / LORA_RANK * ",
            "self.base.weight + ",
            ("peft merges as we do",),
        ),
    ),
)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_cuts_the_graph_as_the_page_says(tmp_path):
    page = harness.definitions("lora", tmp_path)
    page.transformers, page.peft = transformers, peft
    model = page.by_hand(page.base_model()).model
    hidden, layer = model.embed_tokens(page.batches()[0]), model.layers[0].mlp
    with pytest.raises(RuntimeError, match="element 0 of tensors does not require grad and does"):
        checkpoint(layer, hidden, use_reentrant=True).sum().backward()
    checkpoint(layer, hidden, use_reentrant=False).sum().backward()
    assert layer.up_proj.b.grad.any()
