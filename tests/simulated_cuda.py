"""A CUDA device that is simulated on a CPU, with real numbers.

Each storage that would be on the GPU carries a mark, and Python sees `cuda:0` on its tensors. An operation on marked
and unmarked tensors fails as it would on CUDA. It counts kernels, the host's waits, and which attention kernel each
call would get. A CUDA graph records its operations, and replays them on the same tensors.
It has no NCCL and no bitsandbytes, and its autocast is the CPU's.
"""

import collections
import contextlib
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from forktune.engine.distributed.process_group import ProcessGroup
from forktune.models.patches import gating
from tests.simulated_kernels import STAND_INS

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)

# Their result, or its shape, depends on values that the host has to read.
_READING = {
    aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select, aten._unique2,
    aten.unique_consecutive, aten.item,
}  # fmt: skip
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # which take indices from the host
_WITHOUT_KERNEL = {
    aten._unsafe_view,
    aten.detach,
    aten.empty,
    aten.empty_like,
    aten.new_empty,
    aten._local_scalar_dense,
}


@dataclass
class Device:
    kernels: int = 0
    waits: collections.Counter = field(default_factory=collections.Counter)  # by the file that waited
    attention: collections.Counter = field(default_factory=collections.Counter)  # by "flash", "efficient" or "math"
    captures: int = 0
    replays: int = 0
    graph: "_Graph | None" = None  # the one that is being captured
    sync_debug_mode: int | str = 0
    is_copying: bool = False
    backward_depth: int = 0

    def reset(self):
        self.kernels = 0
        self.waits.clear()
        self.attention.clear()

    def wait(self):
        if self.graph is not None:
            pytest.fail(f"{_calling_file()} waits for the device during a capture, which may leave CUDA unusable")
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.waits[_calling_file()] += 1

    def copy(self, tensor, to_gpu):
        self.is_copying = True
        try:
            return _marked(tensor.clone(), to_gpu)
        finally:
            self.is_copying = False


class _Graph:
    def __init__(self, device):
        self.device = device
        self.operations = []
        self.overwritten = []

    def before(self, operation, arguments):
        for argument, schema in zip(arguments, operation._schema.arguments, strict=False):
            if schema.alias_info and schema.alias_info.is_write:
                self.overwritten.append((argument, argument.clone()))

    @contextlib.contextmanager
    def capturing(self, *settings, **named):
        """A real capture runs nothing, so what this one writes is taken back."""
        self.device.captures += 1
        self.device.graph = self
        try:
            yield
        finally:
            self.device.graph = None
        with _without_simulation():
            for tensor, earlier in reversed(self.overwritten):
                tensor.copy_(earlier)

    def replay(self):
        self.device.replays += 1
        self.device.kernels += 1
        with _without_simulation():
            for operation, arguments, named, results in self.operations:
                for old, new in zip(
                    _tensors(results), _tensors(_as_cuda_computes(operation, arguments, named)), strict=True
                ):
                    if _storage(old).data_ptr() != _storage(new).data_ptr():
                        old.copy_(new)


@contextlib.contextmanager
def _without_simulation():
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
        yield


def _storage(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # transformers builds some masks under vmap
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def _is_on_gpu(place):
    if isinstance(place, torch.Tensor):
        return getattr(_storage(place), "is_on_gpu", False)
    return str(place).startswith("cuda")


def _marked(tensor, is_on_gpu=True):
    _storage(tensor).is_on_gpu = is_on_gpu
    return tensor


def _calling_file():
    frame = sys._getframe()
    while any(part in frame.f_code.co_filename for part in ("/torch/", __file__, "contextlib", "unittest")):
        frame = frame.f_back
    return "/".join(frame.f_code.co_filename.split("/")[-2:])


def _can_use_flash(query, has_bfloat16):
    is_half = query.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
    return has_bfloat16 and is_half and query.shape[-1] <= 256


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, device, tensor, to_gpu):
        ctx.device, ctx.to_gpu = device, to_gpu
        return device.copy(tensor, to_gpu)

    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.device.copy(gradient, not ctx.to_gpu), None


class _PythonView(TorchFunctionMode):
    """What Python code sees of the device, and the transfers that it asks for."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, arguments=(), named=None):
        named = dict(named or {})
        name = getattr(function, "__name__", "")
        first = arguments[0] if arguments and isinstance(arguments[0], torch.Tensor) else None
        is_marked = first is not None and _is_on_gpu(first)
        if is_marked and name == "__get__":
            attributes = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in attributes:
                return attributes[attribute]
        if is_marked and name in ("pin_memory", "numpy", "__array__"):
            raise RuntimeError(f"{name} needs a tensor on the CPU, in {_calling_file()}")
        if name == "pin_memory":
            return first
        if is_marked and name == "tolist":
            self.device.wait()
        if is_marked and name == "scaled_dot_product_attention":
            return self._attend(*arguments, **named)
        if first is not None and name in ("to", "cpu", "cuda") and not first.is_meta:
            return self._move(function, name, arguments, named)
        if _is_on_gpu(named.get("device")) or (is_marked and name.startswith("new_") and "device" not in named):
            return self._create(function, name, arguments, named)
        return function(*arguments, **named)

    def _move(self, function, name, arguments, named):
        tensor, *given = *arguments, *named.values()
        places = [value for value in given if isinstance(value, str | torch.device | torch.Tensor)]
        place = places[0] if places else tensor if name == "to" else name
        if not isinstance(place, torch.Tensor) and str(place) == "meta":
            return function(*arguments, **named)
        dtypes = [getattr(value, "dtype", value) for value in given if isinstance(value, torch.dtype | torch.Tensor)]
        if _is_on_gpu(place) != _is_on_gpu(tensor):
            if not named.get("non_blocking"):
                self.device.wait()
            tensor = _Transfer.apply(self.device, tensor, _is_on_gpu(place))
        return tensor.to(dtypes[0] if dtypes else tensor.dtype, copy=named.get("copy", False))

    def _create(self, function, name, arguments, named):
        result = function(*arguments, **named | ({"device": "cpu"} if "device" in named else {}))
        if name in ("tensor", "as_tensor", "new_tensor") and not (name != "new_tensor" and _is_on_gpu(result)):
            self.device.wait()  # it is a copy from memory that is not pinned
            return self.device.copy(result, to_gpu=True)
        return _marked(result)

    def _attend(self, query, key, value, attn_mask=None, *more, **named):
        """torch's order of preference from Ampere on, with cuDNN's kernel off."""
        if attn_mask is None and _can_use_flash(query, torch.cuda.is_bf16_supported(including_emulation=False)):
            self.device.attention["flash"] += 1
        else:
            self.device.attention["efficient" if query.shape[1] == key.shape[1] else "math"] += 1
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask, *more, **named)


class _Operations(TorchDispatchMode):
    """Refuses mixed devices, marks the results, and counts."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        kind = operation.overloadpacket
        with torch._C.DisableTorchFunction():
            if graph := self.device.graph:
                graph.before(operation, arguments)
            result = _as_cuda_computes(operation, arguments, named or {})
            if graph:
                graph.operations.append((operation, arguments, named or {}, result))
            if name := STAND_INS.get(operation, (None, None))[1]:
                self.device.attention[name] += 1
            if self.device.is_copying or kind in (aten.set_, aten._has_compatible_shallow_copy_type):
                return result
            inputs = _tensors((arguments, named))
            is_on_gpu = any(map(_is_on_gpu, inputs))
            if is_on_gpu and self._waits(kind, arguments, inputs):
                self.device.wait()
            is_autograds_own = self.device.backward_depth and not inputs and "/torch/autograd" in _python_caller()
            if (is_on_gpu and kind is not aten.copy_) or is_autograds_own:
                for tensor in _tensors(result):
                    _marked(tensor)
            self.device.kernels += is_on_gpu and not operation.is_view and kind not in _WITHOUT_KERNEL
            return result

    def _waits(self, kind, arguments, inputs):
        on_host = [tensor for tensor in inputs if tensor.ndim and not _is_on_gpu(tensor)]  # a scalar may stay there
        indices = _tensors(arguments[1]) if kind in _INDEXING else []
        are_indices = all(any(tensor is index for index in indices) for tensor in on_host)
        if on_host and kind is not aten.copy_ and not are_indices:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {kind} in {_calling_file()}")
        selects_by_mask = kind is aten.index and any(index.dtype == torch.bool for index in indices)
        is_asynchronous = kind is aten.copy_ and len(arguments) > 2 and arguments[2] and _is_on_gpu(arguments[0])
        return (bool(on_host) and not is_asynchronous) or selects_by_mask or kind in _READING


def _as_cuda_computes(operation, arguments, named):
    if operation.overloadpacket is aten.histc:  # of integers, which a CPU refuses
        return operation(arguments[0].float(), *arguments[1:], **named)
    if operation in STAND_INS and _is_on_gpu(arguments[0]):
        with torch.autocast("cpu", enabled=False):
            return STAND_INS[operation][0](*arguments, **named)
    return operation(*arguments, **named)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf.is_meta]


def _python_caller():
    """Return the file whose call into C++ is running. The engine's own operations have only `backward` above them."""
    frame = sys._getframe()
    while any(part in frame.f_code.co_filename for part in (__file__, "/_dynamo/", "/torch/_compile", "/torch/_ops")):
        frame = frame.f_back
    return frame.f_code.co_filename


def simulated(device):
    return simulated_cuda() if device == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def simulated_cuda(free_bytes=80 * 2**30, has_bfloat16=True):
    """Yield the `Device` on which every run within this trains."""
    device = Device()
    run_backward, start_cluster = torch.autograd._engine_run_backward, ProcessGroup.__init__
    start_autocast = torch.autocast.__init__
    is_autocast_enabled, autocast_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype

    def backward(*arguments, **named):
        device.backward_depth += 1
        try:
            with _PythonView(device):  # which torch has left, in calling `Tensor.backward` through it
                return run_backward(*arguments, **named)
        finally:
            device.backward_depth -= 1

    def cluster_on_cuda(cluster, *arguments, **named):
        start_cluster(cluster, *arguments, **named)
        cluster.device = CUDA

    def autocast_on_cpu(autocast, device_type, *arguments, **named):
        start_autocast(autocast, "cpu", *arguments, **named)

    replacements = {
        "torch.autograd._engine_run_backward": backward,
        "forktune.engine.distributed.process_group.ProcessGroup.__init__": cluster_on_cuda,
        "forktune.models.patches.fused_linear.prefers_onednn": lambda: False,
        "torch.autocast.__init__": autocast_on_cpu,
        "torch.is_autocast_enabled": lambda device_type="cuda": is_autocast_enabled("cpu"),
        "torch.get_autocast_dtype": lambda device_type: autocast_dtype("cpu"),
        "torch.backends.cuda.can_use_flash_attention": lambda call: _can_use_flash(call.query, has_bfloat16),
        "torch.backends.cuda.can_use_efficient_attention": lambda call: call.query.shape[-1] % 8 == 0,
        "forktune.models.patches.gating.compiled": lambda: gating.PLAIN,  # the compiler would see through all this
        "torch.cuda.CUDAGraph": lambda: _Graph(device),
        "torch.cuda.graph": _Graph.capturing,
        "torch.cuda.graph_pool_handle": object,
        "torch.cuda.Stream": Mock(),
        "torch.cuda.current_stream": Mock(),
        "torch.cuda.stream": contextlib.nullcontext,
        "torch.cuda.get_sync_debug_mode": lambda: device.sync_debug_mode,
        "torch.cuda.set_sync_debug_mode": lambda mode: setattr(device, "sync_debug_mode", mode),
        "torch.cuda.is_bf16_supported": lambda including_emulation=True: has_bfloat16 or including_emulation,
        "torch.cuda.get_device_capability": lambda *_: (9, 0) if has_bfloat16 else (7, 5),
        "torch.cuda.get_device_properties": lambda *_: SimpleNamespace(memory_clock_rate=2.6e6, memory_bus_width=5120),
        "torch.cuda.is_current_stream_capturing": lambda: device.graph is not None,
        "torch.cuda.synchronize": lambda *_: device.wait(),
        "torch.cuda.mem_get_info": lambda *_: (free_bytes, 80 * 2**30),
        "torch.cuda.memory_reserved": lambda *_: 0,
        "torch.cuda.memory_allocated": lambda *_: 0,
        "torch.cuda.max_memory_allocated": lambda *_: 0,
        "torch.utils.checkpoint._infer_device_type": lambda *_: "cpu",
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        # A recomputed tensor is not yet marked when checkpointing compares it with the first.
        same_shape = {"default": lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}}
        stack.enter_context(patch.dict(checkpoint._allowed_determinism_checks_to_fns, same_shape))
        with _PythonView(device), _Operations(device):
            yield device
