"""Fake CUDA devices whose tensors hold real values.

`FakeTensorMode` has no values, so neither `generate` nor a backward pass runs under it. Here each tensor stays on the
CPU, while Python sees the device that its storage is tagged with. An operation on two devices raises as it does on
CUDA. A kernel that exists only there has its arguments checked under `FakeTensorMode`, and its result from a reference.
"""

import functools
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import _engine_run_backward
from torch.nn.attention import varlen
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

CPU = torch.device("cpu")
# Their result or its shape depends on the values.
WAITING = {"_local_scalar_dense", "item", "equal", "is_nonzero", "nonzero", "masked_select", "_unique2", "bincount"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
TO, GROUP = Tensor.to, torch._C._group_tensors_by_device_and_dtype


def device_of(tensor):
    """None for what C++ has made in a backward pass, which takes its device from a tensor that it sees as the CPU's."""
    with torch._C.DisableTorchFunction():
        return tensor.device if tensor.is_meta else getattr(tensor.untyped_storage(), "fake_device", CPU)


def _tag(values, device):
    with torch._C.DisableTorchFunction():
        for tensor in tree_leaves(values):
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                tensor.untyped_storage().fake_device = device
    return values


def _named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _regrouped(*args):
    """For optimisers, whose weights are all on one device here."""
    return {(device_of(group[0][0][0]), dtype): group for (_, dtype), group in GROUP(*args).items()}


def _from_the_end(tokens, offsets):
    """Each token's document, and its place from that one's end: flash attention aligns queries and keys there."""
    places = torch.arange(len(tokens), device=tokens.device)
    document = (places[:, None] >= offsets).sum(1)
    return document, places - offsets[document]


class FakeCuda:
    """`waits` names each operation for which the host would wait, and `launches` each kernel."""

    def __init__(self):
        self.waits, self.launches = [], []
        self.target = None  # of the call that is running

    @contextmanager
    def active(self):
        autocast, enabled, dtype = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype
        patches = [
            patch.object(torch.autocast, "__init__", lambda mode, device_type, *a, **k: autocast(mode, "cpu", *a, **k)),
            patch.object(torch, "is_autocast_enabled", lambda device_type="cuda": enabled("cpu")),
            patch.object(torch, "get_autocast_dtype", lambda device_type: dtype("cpu")),
            patch.object(torch.cuda, "get_device_capability", lambda device=None: (8, 0)),
            patch.object(torch.accelerator, "get_memory_info", lambda device=None: (2**30, 2**30)),
            patch.object(torch.cuda, "current_device", lambda: 0),
            patch.object(torch.cuda, "set_device", lambda device: None),
            patch.object(torch.cuda, "get_rng_state", lambda device=None: None),
            patch.object(torch.cuda, "set_rng_state", lambda state, device=None: None),
            patch.object(torch._C, "_group_tensors_by_device_and_dtype", _regrouped),
            # The hooks that save tensors run within a call, where their true device shows.
            patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: (x.shape, x.dtype)),
            patch.object(varlen, "varlen_attn", self._varlen(varlen.varlen_attn)),
        ]
        with ExitStack() as stack:
            for each in (*patches, _Calls(self), _Kernels(self)):
                stack.enter_context(each)
            yield self

    @contextmanager
    def as_one_kernel(self, name, function, *args, **kwargs):
        """Check the call on fake tensors. The block computes its result."""
        devices = {id(x): device_of(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        with _disable_current_modes(), torch._C.DisableTorchFunction(), FakeTensorMode(), torch.no_grad():
            args, kwargs = tree_map_only(
                Tensor,
                lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=devices[id(x)]),
                (args, kwargs),
            )
            function(*args, **kwargs)
        waits, launches = len(self.waits), len(self.launches)
        yield
        self.waits[waits:], self.launches[launches:] = [], [name]

    def _varlen(self, real):
        @functools.wraps(real)
        def varlen_attn(q, k, v, q_offsets, k_offsets, *args, **options):
            assert q.dtype == k.dtype == v.dtype in (torch.bfloat16, torch.float16)
            assert q_offsets.dtype == k_offsets.dtype == torch.int32
            assert options.get("enable_gqa") or q.shape[1] == k.shape[1]
            with self.as_one_kernel("varlen_attn", real, q, k, v, q_offsets, k_offsets, *args, **options):
                (q_document, q_place), (k_document, k_place) = _from_the_end(q, q_offsets), _from_the_end(k, k_offsets)
                assert args == (q_offsets.diff().max(), k_offsets.diff().max())
                distance, (left, right) = q_place[:, None] - k_place, options["window_size"]
                seen = (q_document[:, None] == k_document) & (distance >= -right) & ((distance <= left) | (left < 0))
                heads = (x.transpose(0, 1)[None] for x in (q, k, v))
                attend = torch.nn.functional.scaled_dot_product_attention
                return attend(*heads, seen, scale=options["scale"], enable_gqa=True)[0].transpose(0, 1)

        return varlen_attn


class _Calls(TorchFunctionMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_function__(self, function, types, args=(), kwargs=None):
        cuda, kwargs, name = self.cuda, dict(kwargs or {}), function.__name__
        if name == "__get__" and (attribute := function.__self__.__name__) in ("device", "is_cuda", "is_cpu"):
            device = device_of(args[0]) or torch.device("cuda", 0)
            return device if attribute == "device" else device.type == attribute.removeprefix("is_")
        if function is Tensor.backward:  # with this mode on, for backward passes that are written in Python
            with self._running(None), self:
                return _engine_run_backward((args[0],), (torch.ones_like(args[0]),), False, False, (), True, True)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name == "addmm" and "out_dtype" in kwargs:
            # torch 2.11 has the kernel, but cannot run it on fake tensors.
            check = function if torch.__version__ >= "2.14" else lambda _, a, b, **__: torch.mm(a, b)
            with cuda.as_one_kernel(name, check, *args, **kwargs):
                return kwargs["out"].copy_(args[0] + args[1].float() @ args[2].float())
        devices = [device_of(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        target = next((device for device in devices if device != CPU), CPU)
        if name in ("tolist", "numpy", "__array__") and target != CPU:
            if name != "tolist":
                raise TypeError(f"can't convert {target} device type tensor to numpy")
            cuda.waits.append(name)
        if name == "__deepcopy__":  # it goes through storages, which have no tag
            with _disable_current_modes():
                return _tag(function(*args), device_of(args[0]))
        asked = None if kwargs.get("device") is None else _named(kwargs["device"])
        if asked is not None and asked.type == "cuda":
            kwargs["device"] = CPU
        if name in ("tensor", "as_tensor", "new_tensor"):
            with self._running(target if name != "new_tensor" else CPU):
                return self._move("to", function(*args, **kwargs), asked or target)
        with self._running(asked or target):
            result = function(*args, **kwargs)
        return result if asked is None else _tag(result, asked)

    @contextmanager
    def _running(self, target):
        before, self.cuda.target = self.cuda.target, target
        try:
            yield
        finally:
            self.cuda.target = before

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        source = device_of(tensor)
        if name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            device = device_of(args[0]) if args and isinstance(args[0], Tensor) else device and _named(device)
        else:
            device, dtype, non_blocking = _named(args[0] if args else name), None, False
        if device in (None, source) or source is None:
            return TO(tensor, dtype or tensor.dtype, copy=copy)
        if device.type == "meta":
            return TO(tensor, device, dtype)
        if CPU in (source, device) and not non_blocking:
            self.cuda.waits.append(f"copy to {device.type}")
        return _Copy.apply(tensor, source, device).to(dtype or tensor.dtype)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, source, target):
        ctx.source = source
        return _tag(tensor.clone(), target)

    @staticmethod
    def backward(ctx, grad):
        return _tag(grad.clone(), ctx.source), None, None


class _Kernels(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(function, args, kwargs or {})

    def _run(self, function, args, kwargs):
        cuda, name = self.cuda, function.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if name in ("set_", "_has_compatible_shallow_copy_type"):
            return function(*args, **kwargs)
        if function.is_view:  # or, in inference mode, a cast that may be one
            return _tag(function(*args, **kwargs), device_of(args[0]))
        if name in INDEXING and device_of(args[0]) != CPU:
            indices = [x for x in args[1] if x is not None]
            cuda.waits += [name for x in indices if x.dtype == torch.bool or device_of(x) == CPU]
            tensors = [x for x in tensors if device_of(x) != CPU or not any(x is index for index in indices)]
        devices = {device_of(x) for x in tensors if x.ndim or device_of(x) != CPU} - {None}
        if name == "copy_":
            cuda.waits += [name] * (len(devices) > 1 and CPU in devices and not any(args[2:]))
            devices = {device_of(args[0])}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device, but found {devices}")
        device = devices.pop() if devices else cuda.target
        result = function(*args, **kwargs)
        if device != CPU:
            unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
            cuda.waits += [name] * (name in WAITING or unsized)
            cuda.launches += [name] * ("empty" not in name and "view" not in name)
        given = {x.untyped_storage()._cdata for x in tensors}
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.untyped_storage()._cdata not in given]
        _tag(made, device)
        return result
