"""Replaces each of torch's CUDA kernels by the CPU's, run on the same memory.

Installing them does not start CUDA, so a process can still fork afterwards. On simulated GPUs,
importing torch imports this module, so import torch first.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from everyrank.simulator import substitutes
from everyrank.simulator.substitutes import Kernel

C: Any = torch._C  # its stubs lack most of what is called here
CPU = torch.device("cpu")
#: The kernels last as long as this object.
REGISTRY = torch.library.Library("aten", "IMPL")

#: These launch no kernel, so torch's own CUDA code runs.
NATIVE = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
#: These launch kernels, though the dispatcher lists none for CUDA.
UNLISTED = {"convolution", "convolution_backward"}
#: Their indices may be on the CPU.
INDEXING = {"index", "index_put_", "_index_put_impl_"}
#: The host needs a value from the GPU, most often the size of the result.
SYNCHRONIZING = {
    "_unique",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}


@functools.cache  # nested import hooks may each call it
def install() -> None:
    kernels = {name: computing_kernel(name, op) for name, op in operators()}
    register(kernels | {"copy_": _copy, "_foreach_copy_": _copy_each})


def register(kernels: Mapping[str, Kernel]) -> None:
    """Make these torch's CUDA kernels, and turn off what would launch others."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being replaced
        for name, kernel in kernels.items():
            REGISTRY.impl(name, never_compiled(kernel), "CUDA")
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    inductor: Any = torch._TorchCompileInductorWrapper
    inductor.__call__ = _compile_without_triton


def never_compiled(kernel: Kernel) -> Kernel:
    """torch.compile would trace a Python kernel that it meets between two of its graphs."""
    frames = C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def with_numbers_as_tensors(op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """torch wraps the 5 of ``x % 5`` in a tensor, and a Python kernel gets the plain number."""
    if C._should_allow_numbers_as_tensors(op._opname):
        return args
    first = next((arg for arg in args if isinstance(arg, Tensor)), None)
    return [
        torch.tensor(arg, dtype=torch.result_type(first, arg), device=CPU)
        if first is not None and isinstance(arg, int | float) and str(declared.type) == "Tensor"
        else arg
        for arg, declared in zip(args, op._schema.arguments, strict=False)
    ]


@functools.cache
def _library() -> ctypes.CDLL:
    """The preloaded library. A call through it releases the GIL."""
    library = ctypes.CDLL(None)
    library.simulator_await_turn.argtypes = [ctypes.c_int, ctypes.c_void_p]
    library.simulator_synchronize.argtypes = [ctypes.c_int, ctypes.c_void_p]
    library.simulator_device_bit.restype = ctypes.c_size_t
    return library


@functools.cache
def _device_bit() -> int:
    """A GPU address is a host address with this bit set, so that the host faults on it."""
    return _library().simulator_device_bit()


def operators() -> Iterator[tuple[str, OpOverload]]:
    for qualified in C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        packet, _, overload = name.partition(".")
        if namespace != "aten" or packet in NATIVE or name == "_foreach_copy_":
            continue
        if name in UNLISTED or C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view:
                yield name, op


def _compile_without_triton(
    self: object, graph: torch.fx.GraphModule, inputs: Sequence[Any], **_: Any
) -> Callable[..., Any]:
    """Dynamo and AOTAutograd still trace the model, but Inductor generates no GPU code."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def run_as_it_is(module: torch.fx.GraphModule, _: object) -> Callable[..., Any]:
        # As Inductor does, since a kernel may choose other strides than the trace assumed.
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default
        module.recompile()
        return make_boxed_func(module.forward)

    return aot_autograd(fw_compiler=run_as_it_is)(graph, inputs)


def below_dispatch(function: Kernel) -> Kernel:
    """A real kernel is invisible to autograd, autocast, the profiler and dispatch modes."""

    def hidden(*args: Any, **kwargs: Any) -> Any:
        with (
            C._DisableTorchDispatch(),
            C.DisableTorchFunction(),
            C._DisableAutocast(),
            C._AutoDispatchBelowADInplaceOrView(),
        ):
            return function(*args, **kwargs)

    return hidden


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor on the memory of a CUDA one."""
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
    address = storage.data_ptr() & ~_device_bit()
    storage = C._construct_storage_from_data_pointer(address, CPU, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _await_turn(index: int) -> None:
    if _library().simulator_await_turn(index, C._cuda_getCurrentRawStream(index)):
        raise torch.AcceleratorError("CUDA error: initialization error")


def synchronize(index: int) -> None:
    _library().simulator_synchronize(index, C._cuda_getCurrentRawStream(index))


@functools.cache
def require_kernel_image(index: int) -> None:
    """Machine code runs within its major version, and PTX on any later GPU."""
    major, minor = torch.cuda.get_device_capability(index)
    for arch in torch.cuda.get_arch_list():
        kind, _, number = arch.partition("_")
        built_for = divmod(int(number.rstrip("af")), 10)
        if built_for <= (major, minor) and (kind == "compute" or built_for[0] == major):
            return
    raise torch.AcceleratorError(
        "CUDA error: no kernel image is available for execution on the device"
    )


class _Launch:
    """One call of a kernel. It maps the arguments to the host, and the results back."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self.other_device: torch.device | None = None
        #: Each CPU alias and its CUDA tensor, by the alias's id.
        self.aliases: dict[int, tuple[Tensor, Tensor]] = {}

    def to_host(self, value: Any, may_be_on_cpu: bool = False) -> Any:
        if isinstance(value, Tensor):
            if not value.is_cuda:
                if value.dim() and not may_be_on_cpu:  # a CPU scalar is passed by value
                    self.other_device = value.device
                return value
            self.note_device(value.device)
            alias = on_host(value)
            self.aliases[id(alias)] = alias, value
            return alias
        if isinstance(value, list | tuple):
            return [self.to_host(item, may_be_on_cpu) for item in value]
        if isinstance(value, torch.device):
            index = torch.cuda.current_device() if value.index is None else value.index
            self.note_device(torch.device("cuda", index))
            return CPU
        return value

    def note_device(self, device: torch.device) -> None:
        if self.device is None:
            self.device = device
        elif device != self.device:
            self.other_device = device

    def to_device(self, value: Any, mutable: bool) -> Any:
        if isinstance(value, Tensor):
            if mutable and id(value) in self.aliases:
                return self.aliases[id(value)][1]
            result = torch.empty_like(value, device=self.device)
            on_host(result).copy_(value)
            return result
        if isinstance(value, list):
            return [self.to_device(item, mutable) for item in value]
        if isinstance(value, tuple):
            return tuple(self.to_device(item, mutable) for item in value)
        return value

    def resize_outputs(self) -> None:
        for alias, tensor in self.aliases.values():
            if alias.shape != tensor.shape:
                on_host(torch.ops.aten.resize_(tensor, alias.shape)).copy_(alias.clone())


def computing_kernel(overload: str, op: OpOverload) -> Kernel:
    body = substitutes.BY_NAME.get(overload, op)
    name, mutable = op._opname, op._schema.is_mutable
    random = any(a.name == "generator" and a.kwarg_only for a in op._schema.arguments)
    in_place = mutable and name.endswith("_")

    @below_dispatch
    def kernel(*args: Any, **kwargs: Any) -> Any:
        launch = _Launch()
        indexing = name in INDEXING
        host_args = [launch.to_host(arg, indexing and i == 1) for i, arg in enumerate(args)]
        host_kwargs = {key: launch.to_host(value) for key, value in kwargs.items()}
        if in_place and isinstance(args[0], Tensor) and not args[0].is_cuda:
            launch.other_device = args[0].device
        if launch.other_device:
            raise two_devices(op, launch.device, launch.other_device)
        assert launch.device is not None  # or the dispatcher would not have chosen CUDA
        index = launch.device.index
        require_kernel_image(index)
        _await_turn(index)
        if makes_the_host_wait(name, args, kwargs):
            synchronize(index)
        if random:
            host_kwargs["generator"] = substitutes.generator(kwargs.get("generator"), index)
        result = body(*with_numbers_as_tensors(op, host_args), **host_kwargs)
        if mutable:
            launch.resize_outputs()
        return launch.to_device(result, mutable)

    return kernel


def two_devices(op: OpOverload, first: object, second: object) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {second}! (in {op})"
    )


def makes_the_host_wait(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if name in INDEXING:
        indices = [index for index in args[1] if index is not None]
        masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
        if name != "index" and len(indices) == len(masks) == 1:
            value = args[2]
            if not value.is_cuda and value.numel() == 1 and masks[0].is_cuda:
                return False  # torch turns it into masked_fill_
        return bool(masks) or not all(index.is_cuda for index in indices)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in SYNCHRONIZING


@below_dispatch
def _copy(target: Tensor, source: Tensor | complex, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=target.dtype, device=CPU)
    if target.is_meta or source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    gpus = [tensor.device.index for tensor in (target, source) if tensor.is_cuda]
    for index in gpus:
        _await_turn(index)
    if len(gpus) == 1 and target.numel():
        on_cpu = source if target.is_cuda else target
        if not (non_blocking and on_cpu.is_pinned()):
            synchronize(gpus[0])
    to, data = (on_host(tensor) if tensor.is_cuda else tensor for tensor in (target, source))
    to.copy_(data)
    return target


def _copy_each(
    targets: Sequence[Tensor], sources: Sequence[Tensor], non_blocking: bool = False
) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target.is_cuda or source.is_cuda:
            _copy(target, source, non_blocking)
        else:
            target.copy_(source)
