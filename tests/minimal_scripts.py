"""Running a lesson's ``minimal.py``, and training the same model in one process."""

import inspect
import os
import re
import runpy
import sys
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.nn.functional as F
from torch import nn

from everyrank import catalog
from everyrank.launch import local, store
from tests import harness, processes

NAMES = [program.name for program in catalog.programs() if program.minimal]
HUGGING_FACE = ("pretrained", "lora")
TIMEOUT = timedelta(minutes=2)


@dataclass(frozen=True)
class Settings:
    """What a test changes, in the script and in the reference alike."""

    dtype: torch.dtype = torch.float32
    optimizer: str = "AdamW"
    max_norm: float = 1.0
    #: Two batches, and a part of a third.
    characters: int = 2_000

    def apply(self, source):
        if self.dtype == torch.float64:  # autocast leaves float64 alone, but FSDP's policy does not
            source = source.replace("use_bf16 = ", "use_bf16 = False and ")
            source = source.replace("dtype=torch.bfloat16", "dtype=torch.float64")
        source = source.replace("torch.optim.AdamW", f"torch.optim.{self.optimizer}")
        source = source.replace("torch.float32", str(self.dtype))
        source = source.replace("3, 48, 1.0", f"3, 48, {self.max_norm}")
        source = source.replace("[:10_000]", f"[:{self.characters}]")
        return source.replace("\nEPOCHS, ", f"\ntorch.set_default_dtype({self.dtype})\nEPOCHS, ")


AS_WRITTEN = Settings(characters=10_000)
SHORTENED = Settings()
#: Adam hides a gradient of the wrong scale, and so does clipping.
UNCLIPPED = Settings(torch.float64, "SGD", max_norm=1e9)
CLIPPED = Settings(torch.float64, "SGD", max_norm=0.05)
#: With optimizer state, which a checkpoint must hold.
ADAM = Settings(torch.float64)


def fewest_ranks(name):
    return {"gpu_training": 1, "rpc_ddp_tutorial": 3}.get(name, 2)


def limit(name, settings):
    """Of ``error``. transformers computes its norms in float32, whatever the model's type."""
    if settings.dtype == torch.float32:
        return 1e-2
    return 1e-5 if name in HUGGING_FACE else 1e-9


def definitions(name):
    return runpy.run_path(str(catalog.find(name).minimal))


def source(name, settings=SHORTENED, edits=()):
    text = harness.source(name, "minimal.py")
    for old, new in dict(edits).items():
        text = harness.Break("", old, new, ()).apply(text)
    # One device shuffles by the global random state, which the reference cannot follow.
    return settings.apply(text.replace("shuffle=True", "shuffle=False"))


def _rank(folder, flags):
    os.chdir(folder)
    sys.argv = ["minimal.py", *flags]
    runpy.run_path("minimal.py", run_name="__main__")


def run(text, folder, nproc, *flags, device="cpu"):
    """On forked ranks, which start much sooner than torchrun's. Returns what each printed."""
    (folder / "minimal.py").write_text(text, encoding="utf-8")
    ranks = local.launch(
        _rank,
        (folder, [str(flag) for flag in flags]),
        nproc=nproc,
        device_type=device,
        timeout=TIMEOUT,
        logs=folder / "logs",
    )
    assert device == "cpu" or sum(rank.gpu_bytes > 0 for rank in ranks) >= min(nproc, 2)
    return [(folder / f"logs/rank{rank}.log").read_text("utf-8") for rank in range(nproc)]


def torchrun(text, folder, nproc, **variables):
    """The store is the test's, because the one that rank 0 would host is on every interface.

    The variables name no interface, so a script that does not choose loopback itself fails.
    """
    (folder / "minimal.py").write_text(text, encoding="utf-8")
    server = store.host(store.LOOPBACK, TIMEOUT)
    variables |= store.variables(store.LOOPBACK, server.port)
    variables |= dict.fromkeys(store.loopback_variables(), "absent0")
    variables["CUDA_VISIBLE_DEVICES"] = "-1"
    command = ["env", *map("=".join, variables.items()), sys.executable, "minimal.py"]
    return processes.torchrun(folder, nproc, "--no-python", *command)


def real_llama(folder):
    """As published models are: in bfloat16, tied, and with weights that make positions matter."""
    import transformers

    torch.manual_seed(1)
    config = transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=48,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.1,
    )
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.generation_config.eos_token_id = [1, 7]
    model.save_pretrained(folder, max_shard_size="40KB")
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return folder


def _load(folder):
    import transformers

    model = transformers.AutoModelForCausalLM
    return model.from_pretrained(folder, dtype=torch.get_default_dtype())


def _untrained(name, base):
    if name not in HUGGING_FACE:
        torch.manual_seed(0)
        if name != "rpc_ddp_tutorial":
            return definitions("gpu_training")["Transformer"]()
        model = definitions("gpu_training")["Transformer"]()
        torch.manual_seed(0)
        parts = definitions(name)
        model.load_state_dict(
            parts["Transformer"]().state_dict() | {"embed.weight": parts["table"]()}
        )
        return model
    if name == "pretrained":
        return _load(base)
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(_load(base), config)
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.reset_lora_parameters("default", init_lora_weights=True)
    return model


def _train(name, model, settings):
    tokens = torch.tensor(list(inspect.getsource(nn.Module)[: settings.characters].encode()))
    if name in HUGGING_FACE:
        tokens = torch.cat([tokens + 3, torch.tensor([1])])  # as ByT5's tokenizer does
    samples = tokens.unfold(0, 17, 16)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rate = {"pretrained": 5e-5, "lora": 2e-4}.get(name, 3e-3)
    optimizers = []
    if has_server := name == "rpc_ddp_tutorial":
        optimizers.append(torch.optim.SGD([trained.pop(0)], lr=10))
    optimizers.append(getattr(torch.optim, settings.optimizer)(trained, lr=rate))
    for epoch in (1, 2, 3):
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(epoch))
        ordered = samples if name == "gpu_training" else samples[order]
        for batch in ordered[: len(samples) // 48 * 48].split(48):
            model.zero_grad()
            output = model(batch[:, :-1])
            logits = output.logits if name in HUGGING_FACE else output
            F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
            if not has_server:
                nn.utils.clip_grad_norm_(trained, settings.max_norm)
            for optimizer in optimizers:
                optimizer.step()


def result(folder):
    """The folder in which the last run on ``folder`` says that it saved."""
    return folder / re.findall(r"saved in (.+)", (folder / "logs/rank0.log").read_text("utf-8"))[-1]


def _saved(name, folder, base):
    """What the script wrote, loaded as its user would load it."""
    if name == "pretrained":
        return _load(folder)
    if name == "lora":
        import peft

        return peft.PeftModel.from_pretrained(_load(base), folder, torch_device="cpu")
    files = [torch.load(path, map_location="cpu") for path in folder.glob("*.pt")]
    weights = {key: tensor for file in files for key, tensor in file.items()}
    assert len(weights) == sum(map(len, files))
    model = definitions("gpu_training")["Transformer"]()
    model.load_state_dict(weights)
    return model


def error(name, folder, settings, base=None):
    """The saved weights' distance from one process's, over the distance that training went."""

    def vector(model):
        return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])

    torch.set_default_dtype(settings.dtype)
    try:
        reference = _untrained(name, base)
        start = vector(reference)
        _train(name, reference, settings)
        end = vector(reference)
        return float((vector(_saved(name, folder, base)) - end).norm() / (end - start).norm())
    finally:
        torch.set_default_dtype(torch.float32)


def error_of_a_run(name, folder, nproc, settings, edits=(), device="cpu"):
    """The checkpointing script stops after two epochs, and resumes on other ranks for the third."""
    text = source(name, settings, edits)
    base = real_llama(folder / "base") if name in HUGGING_FACE else None
    if name == "checkpointing":
        run(text.replace("= 3, 48", "= 2, 48"), folder, nproc, device=device)
        (unfinished := folder / "minimal-checkpoints/epoch-3").mkdir()
        (unfinished / "__0_0.distcp").write_bytes(b"a save that was killed")
        nproc += 1
    outputs = run(text, folder, nproc, *(["--model", base] if base else []), device=device)
    if name == "checkpointing":
        assert re.findall(r"epoch (\d): loss", outputs[0]) == ["1", "2", "3"]  # the log has both
    return error(name, result(folder), settings, base)
