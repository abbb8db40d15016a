"""A pretended "cuda:0", for a CUDA build of the pinned torch on a machine with no GPU.

    python -m pytest -p tests.gpu.simulator -m gpu tests/gpu
    python -m tests.gpu.simulator sft.py --model random:lfm2-vl-tiny ...

Tensors carry torch's real CUDA dispatch keys, so CUDA's autocast rules apply, but their storage is host memory and CPU
kernels do the work. Mixing devices raises, and what would make the host wait is counted. It cannot show real kernels,
speed, fragmentation, NCCL or vLLM. It leans on torch's private parts: "Found no NVIDIA driver" means that an operation
has gone round it.
"""

import atexit
import ctypes
import os
import runpy
import sys
import threading
import weakref
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import torch.utils._device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

C, aten = torch._C, torch.ops.aten
GPU, CPU, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
WAITS = {"_local_scalar_dense", "nonzero", "equal", "allclose", "masked_select", "bincount"}
WAITS |= {"_unique2", "unique_consecutive", "unique_dim"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
NO_HOST_SCALARS = {"cat", "stack", "gather", "index_select", "embedding", "scatter", "scatter_add_", "_fused_adamw_"}
ONE_DTYPE = {"native_layer_norm", "native_group_norm"}  # the CPU takes bf16 input with fp32 weights
NO_INTEGERS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution"}
MAY_COPY = {"to", "reshape", "contiguous", "flatten", "resize_"}  # though they are listed as views


@dataclass
class Card:
    """What the GPU is like, which a test may change at any time, and what has happened on it."""

    size: float = 80e9
    capability: tuple = (8, 0)  # under 8 it has no bf16
    storage: torch.device = CPU  # with META, tensors have shapes and no values
    held: int = 0
    peak: int = 0
    waits: Counter = field(default_factory=Counter)  # by the line that caused them
    attention: Counter = field(default_factory=Counter)  # by kernel
    process: int | None = None

    def take(self, count):
        if count > 0 and self.held + count > self.size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.held += count
        self.peak = max(self.peak, self.held)


card = Card()


def _caller():
    """The innermost line that is not a library's."""
    frame = sys._getframe()
    while frame.f_back and ((name := frame.f_code.co_filename) == __file__ or "site-packages" in name or "<" in name):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _on_gpu(x):
    return isinstance(x, torch.Tensor) and x.is_cuda


def _to_host(x):
    """The same memory, as a tensor that the kernels take."""
    if _on_gpu(x):
        memory = x.untyped_storage().host
        return torch.empty(0, dtype=x.dtype, device=memory.device).set_(memory, x.storage_offset(), x.shape, x.stride())
    return card.storage if isinstance(x, torch.device) and x.type == "cuda" else x


def _to_gpu(x):
    if not isinstance(x, torch.Tensor):
        return x
    memory = x.untyped_storage()
    if "counted" not in vars(memory):
        card.take(memory.nbytes())
        memory.counted = weakref.finalize(memory, card.take, -memory.nbytes())
    storage = C._construct_storage_from_data_pointer(memory.data_ptr(), GPU, memory.nbytes())
    storage.host = memory
    layout = {"size": x.shape, "stride": x.stride(), "storage_offset": x.storage_offset(), "dtype": x.dtype}
    return C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def _check(op, name, args, tensors):
    """Raise where CUDA would, and the CPU would not."""
    indices = [x for x in args[1] if x is not None] if name in INDEXING and args[0].is_cuda else []
    if name not in ("_to_copy", "copy_") and any(x.is_cuda for x in tensors):
        for x in tensors:
            scalar = x.ndim == 0 and name not in NO_HOST_SCALARS and not (op._schema.is_mutable and x is args[0])
            if not (x.is_cuda or scalar or any(x is index for index in indices)):
                raise RuntimeError(f"Expected all tensors to be on the same device: cuda:0 and cpu in {op}")
    if name in ONE_DTYPE and len({x.dtype for x in tensors}) > 1:
        raise RuntimeError(f"{op}: CUDA expects one scalar type, but found {[x.dtype for x in tensors]}")
    if name in NO_INTEGERS and not tensors[0].is_floating_point():
        raise RuntimeError(f"{op} is not implemented on CUDA for {tensors[0].dtype}")


def _waits(name, args, kwargs, ends_on_gpu):
    """Whether the host would wait for the GPU."""
    if name in ("_to_copy", "copy_"):
        source = args[name == "copy_"]
        unblocked = (kwargs.get("non_blocking") or args[2:] == (True,)) and _is_pinned(source)
        return source.is_cuda != ends_on_gpu and not unblocked
    if name in INDEXING:
        return any(x.dtype == torch.bool or not x.is_cuda for x in args[1] if x is not None)
    return name in WAITS or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _run(op, name, values, named):
    """On the host. The two special cases are CUDA's half_to_float."""
    if name in ("_softmax", "_log_softmax") and values[2]:
        return op(values[0].float(), values[1], False)
    if name.endswith("softmax_backward_data") and values[0].dtype != values[3]:
        return op(*values[:3], values[0].dtype).to(values[3])
    return op(*values, **named)


_SHAPES = {}


def _run_without_values(op, name, values, named):
    """Meta kernels are slow, and a model's layers repeat, so their answers are remembered."""
    if op._schema.is_mutable or any(one.alias_info for one in op._schema.returns) or name == "_unsafe_view":
        return _run(op, name, values, named)

    def layout(x):
        return (x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x

    key = (op, *named, *map(layout, tree_leaves((values, named))))
    if key not in _SHAPES:
        _SHAPES[key] = _run(op, name, values, named)
    return tree_map(_fresh, _SHAPES[key])


def _fresh(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=META) if isinstance(x, torch.Tensor) else x


class _Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        kwargs, name = dict(kwargs or {}), op.overloadpacket.__name__
        given = tree_leaves((args, kwargs))
        tensors = [x for x in given if isinstance(x, torch.Tensor)]
        target, uses_gpu = kwargs.get("device"), any(x.is_cuda for x in tensors)
        working_out_shapes = C._get_dispatch_mode(C._TorchDispatchModeKey.FAKE)  # as DTensor does
        if working_out_shapes or not (uses_gpu or (target and target.type == "cuda")):
            return op(*args, **kwargs)
        if os.getpid() != card.process:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        if (op.is_view or torch.Tag.inplace_view in op.tags) and name not in MAY_COPY:
            return op(*args, **kwargs)
        if op.has_kernel_for_dispatch_key(C.DispatchKey.CompositeImplicitAutograd):  # under inference_mode
            with self:
                return (_attention if name == "scaled_dot_product_attention" else op.decompose)(*args, **kwargs)
        if name in ("_has_compatible_shallow_copy_type", "record_stream"):
            return name != "record_stream" or None

        ends_on_gpu = args[0].is_cuda if name == "copy_" else target.type == "cuda" if target else uses_gpu
        _check(op, name, args, tensors)
        if _waits(name, args, kwargs, ends_on_gpu) and tensors[0].numel():
            card.waits[f"{_caller()} {name}"] += 1
        values, named = tree_map(_to_host, (args, kwargs))
        result = (_run_without_values if card.storage == META else _run)(op, name, values, named)
        originals = {id(hosted): original for original, hosted in zip(given, tree_leaves((values, named)))}

        def back(x):
            if not isinstance(x, torch.Tensor) or id(x) not in originals:
                return _to_gpu(x) if ends_on_gpu else x
            if (original := originals[id(x)]).shape != x.shape:  # resized, as by out=
                original.data = _to_gpu(x)
            return original

        return tree_map(back, result)


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Notes the kernel that torch would choose on an A100, as far as its main rules go, and runs the CPU's."""
    mask, half, grouped = attn_mask, q.dtype != torch.float32, enable_gqa and q.shape[1] != k.shape[1]
    if not q.dtype == k.dtype == v.dtype or mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise RuntimeError(f"attention in mixed dtypes: {q.dtype}, {k.dtype}, {v.dtype}")
    dense = q.ndim == 4 and all(x.stride(-1) == 1 for x in (q, k, v, mask) if x is not None)
    kernel = "efficient" if dense and not grouped and q.shape[-1] % (8 if half else 4) == 0 else "math"
    kernel = "flash" if dense and half and mask is None and q.shape[-1] <= 256 else kernel
    card.attention[kernel] += 1
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
    mask = mask if mask is None else mask.to(q.dtype)
    with torch.autocast("cuda", enabled=False):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) if grouped else x for x in (k, v))
        if card.storage == CPU:
            q, k, v = (x.contiguous() for x in (q, k, v))
            run = aten._scaled_dot_product_flash_attention_for_cpu
            return run(q, k, v, dropout_p, is_causal, attn_mask=mask, scale=scale)[0]
        if mask is None:  # CUDA's own operators, for what they keep
            return aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)[0]
        keys = mask.shape[-1]
        bias = F.pad(mask, (0, -keys % 8))[..., :keys].expand(*q.shape[:3], keys)
        return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, scale=scale)[0]


def _is_pinned(x):
    return "pinned" in vars(x.untyped_storage())


def _pin_memory(x):
    if _is_pinned(x):
        return x
    pinned = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)  # as CUDA's: overlapping memory fails
    pinned.untyped_storage().pinned = True
    return pinned


class _Stream(nullcontext):
    """Streams and events: all work is done at once."""

    def __init__(self, *_, **__):
        super().__init__()

    def __getattr__(self, name):
        return _Stream


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, C.Generator)

    def __call__(cls, device="cpu"):
        return C.Generator()


def _replace_torch_cuda():
    def properties():
        major, minor = card.capability
        return SimpleNamespace(total_memory=card.size, major=major, minor=minor, multi_processor_count=108)

    def reset_peak():
        card.peak = card.held

    answers = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda: card.capability[0] >= 8,
        "get_device_capability": lambda: card.capability,
        "get_device_name": lambda: "simulated",
        "get_device_properties": properties,
        "get_rng_state": lambda: torch.zeros(16, dtype=torch.uint8),
        "mem_get_info": lambda: (card.size - card.held, card.size),
        "memory_allocated": lambda: card.held,
        "memory_reserved": lambda: card.held,
        "max_memory_allocated": lambda: card.peak,
        "max_memory_reserved": lambda: card.peak,
        "reset_peak_memory_stats": reset_peak,
        "synchronize": lambda: card.waits.update([f"{_caller()} synchronize"]),
    }
    answers |= dict.fromkeys(
        ["_lazy_init", "set_device", "empty_cache", "manual_seed_all", "set_rng_state"], type(None)
    )
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer())
    for name in ("device", "stream", "Stream", "Event", "current_stream", "default_stream"):
        setattr(torch.cuda, name, _Stream)
    torch.cuda._initialized, torch.Event = True, _Stream
    torch.get_device_module = lambda device=None: getattr(torch, torch.device(device or GPU).type)
    torch.Generator = _AnyGenerator("Generator", (), {})


def _close_the_ways_round_dispatch():
    tensor, tolist, run_thread = torch.tensor, torch.Tensor.tolist, threading.Thread._bootstrap_inner

    def tensor_of_host_values(data, *args, **kwargs):  # torch reads the scalars in a list with the mode off
        data = tree_map(lambda x: x.cpu() if _on_gpu(x) else x, data) if isinstance(data, list | tuple) else data
        return tensor(data, *args, **kwargs)

    def in_thread(thread):
        C._set_only_lift_cpu_tensors(True)
        with _Dispatch():
            run_thread(thread)

    torch.utils._device._device_constructors()  # cached first, or `with torch.device("meta")` would miss torch.tensor
    torch.tensor, threading.Thread._bootstrap_inner = tensor_of_host_values, in_thread
    torch.Tensor.tolist = lambda x: tolist(x.cpu() if x.is_cuda else x)
    torch.Tensor.is_pinned, torch.Tensor.pin_memory = _is_pinned, _pin_memory
    C._set_only_lift_cpu_tensors(True)  # else torch.tensor(device=) goes round the mode
    C._ensureCUDADeviceGuardSet()  # a device guard that does nothing
    torch.autograd.set_multithreading_enabled(False)


def _keep_autograd_from_the_driver():
    """It asks CUDAHooks whether the device has a context. Give that a copy of its table of methods that says no."""
    get_hooks = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, no = get_hooks(), ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: False)
    header, has_primary_context = 2, 4  # in entries of 8 bytes
    table = (ctypes.c_void_p * 80).from_buffer_copy(ctypes.string_at(hooks[0] - 8 * header, 8 * 80))
    table[header + has_primary_context] = ctypes.cast(no, ctypes.c_void_p)
    atexit.register(hooks.__setitem__, 0, hooks[0])  # torch uses the table after Python has freed ours
    hooks[0] = ctypes.addressof(table) + 8 * header
    _ALIVE.extend([table, no])


def _allow_fsdp():
    """In one process, with gloo in NCCL's place. Storage is never freed."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    _fsdp_param.alloc_storage = _fsdp_param.free_storage = lambda _: None
    torch._subclasses.fake_tensor.init_gpu_context = lambda _: None
    start = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda _, **options: start("gloo", **options)


_ALIVE = []


def install():
    """For the rest of the process."""
    card.process = os.getpid()
    os.environ.pop("ACCELERATE_USE_CPU", None)
    _allow_fsdp()
    _replace_torch_cuda()
    _close_the_ways_round_dispatch()
    _keep_autograd_from_the_driver()
    _ALIVE.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
    _Dispatch().__enter__()


def pytest_configure():
    install()


if __name__ == "__main__":
    install()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    print("host synchronisations:", *(f"{count:6} {where}" for where, count in card.waits.most_common()), sep="\n")
