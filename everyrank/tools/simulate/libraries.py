"""What the simulation changes in torch and in other libraries, so that scripts run unchanged."""

import inspect
import sys
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from everyrank.simulator.hollow import log
from everyrank.simulator.hollow.log import NotSimulated
from everyrank.simulator.hollow.recording import Entry
from everyrank.tools.guard import patching

COMPILED = (
    "torch.compile traced the model, and its operators were then counted one by one. Compiled "
    "kernels fuse them, so expect a shorter step and less memory than this."
)
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.gguf")


def install() -> None:
    for name in ("Stream.synchronize", "Event.synchronize"):
        patching.wrap_now(torch.cuda, name, _noting_the_line)
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache"):
        patching.wrap_now(torch._C, name, _noting_the_line)
    patching.wrap_now(torch, "_TorchCompileInductorWrapper.__call__", _noting_compilation)
    # DDP times its first ten steps for its log, and waits for the GPU to do so. Later steps do not.
    patching.wrap_now(
        torch.distributed, "Logger.set_runtime_stats_and_log", patching.returning(None)
    )
    patching.wrap_now(torch.multiprocessing, "start_processes", _refusing_to_spawn)
    patching.wrap("torch.distributed.checkpoint", "save", _skipping_the_save)
    patching.wrap("torch.distributed.checkpoint", "async_save", _skipping_the_async_save)
    patching.wrap("transformers.modeling_utils", "PreTrainedModel.from_pretrained", _from_config)


def allow_importing_triton() -> None:
    """It is hidden at first, so that a library which can do without it does."""
    del sys.modules["triton"]
    patching.wrap("triton.runtime.jit", "JITFunction.run", _refusing_the_kernel)


def _refusing_the_kernel(_: Any, kernel: Any, *args: Any, **kwargs: Any) -> None:
    raise NotSimulated(f"it launches the Triton kernel {kernel.__name__}")


def _noting_the_line(original: Any, *args: Any, **kwargs: Any) -> Any:
    log.add(Entry.HERE)
    return original(*args, **kwargs)


def _noting_compilation(original: Any, backend: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    parts = (part for part in graph.modules() if isinstance(part, torch.fx.GraphModule))
    if any("flex_attention" in str(node.target) for part in parts for node in part.graph.nodes):
        # Without its Triton kernel, it would hold every score, and seem to run out of memory.
        raise NotSimulated("FlexAttention needs Triton. Choose scaled_dot_product_attention")
    log.assume(COMPILED)
    return original(backend, graph, *args, **kwargs)


def _refusing_to_spawn(*_: Any, **__: Any) -> None:
    raise NotSimulated(
        "the script starts its own ranks. Let it read RANK and WORLD_SIZE, as under torchrun"
    )


def _skipping_the_save(*_: Any, **__: Any) -> None:
    """Its coordinator needs the plan of every rank."""
    log.assume("torch.distributed.checkpoint saved nothing.")


def _skipping_the_async_save(*_: Any, **__: Any) -> Future[None]:
    future: Future[None] = Future()
    _skipping_the_save()
    future.set_result(None)
    return future


def _from_config(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Build the model of a folder that has a config and no weights."""
    given = inspect.signature(original).bind(cls, *args, **kwargs).arguments
    folder = Path(str(given["pretrained_model_name_or_path"]))
    if not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
        return original(cls, *args, **kwargs)
    if kwargs.get("quantization_config") or kwargs.get("tp_plan"):
        raise NotSimulated(f"a quantised or tensor-parallel load needs the weights in {folder}")
    log.assume(f"{folder} has no weights, so its model was built from its config.")
    config = kwargs.get("config") or cls.config_class.from_pretrained(folder)
    config.update({name: kwargs[name] for name in ("use_cache", "num_labels") if name in kwargs})
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype") or "auto"
    options = {"dtype": (config.dtype or torch.float32) if dtype == "auto" else dtype}
    if kwargs.get("attn_implementation"):
        options["attn_implementation"] = kwargs["attn_implementation"]
    config.name_or_path = str(folder)
    model = cls._from_config(config, **options).eval()
    device = kwargs.get("device_map")
    device = device.get("") if isinstance(device, dict) else device
    return model if device is None else model.to("cuda" if device == "auto" else device)
