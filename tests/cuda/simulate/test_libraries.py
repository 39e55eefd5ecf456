"""Scripts that leave the distribution to a library, and a model that is only a config."""

import json

import pytest

from tests.cuda.simulate.scripts import DDP, fitting, script

pytestmark = pytest.mark.cuda
FULL = pytest.mark.full
CONFIG = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
}
PARAMETERS = 2 * 32000 * 4096 + 2 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096) + 4096
LOAD = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32000, (4096, 512))]
"""
SCRIPTS = {
    "the Trainer": """
arguments = transformers.TrainingArguments("out", per_device_train_batch_size=4, bf16=True)
transformers.Trainer(model, arguments, train_dataset=rows).train()
""",
    "Accelerate": """
import accelerate
accelerator = accelerate.Accelerator(mixed_precision="bf16")
loader = torch.utils.data.DataLoader(rows, 4, shuffle=True, num_workers=1, pin_memory=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for batch in loader:
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
""",
    "Lightning": """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model.train()
    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
trainer = lightning.Trainer(devices=8, num_nodes=2, precision="bf16-mixed", max_epochs=1)
trainer.fit(Module(), torch.utils.data.DataLoader(rows, 4))
""",
}


@FULL
@pytest.mark.rotates(1)
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_library_trains_a_model_that_has_only_a_config(name, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    report = fitting(tmp_path, LOAD + SCRIPTS[name], "--gpus", 16, flags=[folder])
    assert report["bytes_by_purpose"]["weights"] == 4 * PARAMETERS
    assert report["bytes_sent"] == pytest.approx(2 * 15 / 16 * 4 * PARAMETERS, rel=0.001)
    assert report["tokens_per_second"] * report["seconds_per_step"] == pytest.approx(16 * 4 * 512)
    assert "built from its config" in " ".join(report["notes"])


@FULL
def test_a_compiled_model_is_traced_and_the_report_says_what_it_assumed(tmp_path):
    report = fitting(tmp_path, script(DDP.replace("mlp()", "torch.compile(mlp())")), "--gpus", 2)
    assert "torch.compile traced the model" in " ".join(report["notes"])
