"""Tensors that say they are on a GPU and hold real values on the CPU, and the rules that operations on them obey."""

import sys
import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
CPU = torch.device("cpu")

# Their result, or its size, depends on values that only the device has.
_READS_VALUES = {
    *(aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose),
    *(aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.unique_dim, aten.unique_consecutive),
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_NO_KERNEL |= {aten._unsafe_view, aten.lift_fresh}
_PRODUCTS = {aten.mm.default, aten.bmm.default}
_HALVES = (torch.float16, torch.bfloat16)
_DOUBLES = (torch.float64, torch.complex128)


def _assign_data(tensor, value):
    """`tensor.data = value`, which `Module.to` relies on. Across devices, the object must change its class."""
    if isinstance(tensor, OnDevice) or isinstance(value, OnDevice):
        replacement = value.detach()
        if isinstance(tensor, torch.nn.Parameter):
            replacement = torch.nn.Parameter(replacement, tensor.requires_grad)
        vars(replacement).update({key: each for key, each in vars(tensor).items() if key not in ("host", "_is_param")})
        torch.utils.swap_tensors(tensor, replacement)
    else:
        torch.Tensor.data.__set__(tensor, value)


DATA = property(torch.Tensor.detach, _assign_data)


class OnDevice(torch.Tensor):
    """A tensor on the simulated device. `host` has its values."""

    data = DATA
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, device):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=device, **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        # Only reached from other threads, as a dispatch mode belongs to the thread that entered it.
        return Watch.current.__torch_dispatch__(func, types, args, kwargs)

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"OnDevice({self.host})"


class Watch(TorchDispatchMode):
    """Runs each operation on the CPU, raises what the card would raise, and counts what a profiler would show."""

    current = None

    def __init__(self, card):
        super().__init__()
        Watch.current = self
        self.card, self.device = card, torch.device(card.type, 0)
        self.memory_fraction = 1.0
        self.memory = self.peak_memory = 0
        """Bytes of live tensors on the device. There is no fragmentation and no workspace."""
        self.storages = set()
        self.operations = set()
        """Each operator that ran on the device, by its name in torch's native_functions.yaml."""
        self.clear()

    def clear(self):
        """Start to count anew."""
        self.waits = Counter()
        """The times that the host waited for the device, by lehr's source line and the cause."""
        self.attention = Counter()
        """Calls by the kernel that torch would choose: cudnn, flash, efficient or math."""
        self.launches = 0
        """Operators that would launch at least one kernel."""

    def wait(self, cause):
        self.waits[f"{_source_line()} {cause}"] += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = _tensors_in([*args, *kwargs.values()])
        on_device = [each for each in tensors if isinstance(each, OnDevice)]
        target = kwargs.get("device")
        ends_on_device = bool(on_device) if target is None else target.type == self.card.type
        if not (on_device or ends_on_device):
            return func(*args, **kwargs)

        self._check_devices(func, args, kwargs, tensors, ends_on_device)
        self.operations.add(func.__name__.removesuffix(".default"))
        self.launches += not func.is_view and func.overloadpacket not in _NO_KERNEL
        if ends_on_device and target is not None:
            kwargs["device"] = CPU
        if self.card.type == "mps":
            kwargs.pop("found_inf", None)  # Its fused optimisers are not known to honour this.
        if func in _PRODUCTS and args[0].dtype in _HALVES and args[0].dtype == args[1].dtype:
            # Tensor cores sum in fp32 too. A CPU's own half-precision products are very slow.
            result = func(args[0].host.float(), args[1].host.float()).to(args[0].dtype)
        elif func is aten.addmm.dtype_out:  # Only CUDA has this product of halves into fp32.
            result = torch.addmm(*(each.host.float() for each in args[:3]), out=kwargs["out"].host)
        else:
            result = func(*_mapped(_host, args), **{key: _mapped(_host, each) for key, each in kwargs.items()})

        changed = {id(each.host): each for each in on_device} if func._schema.is_mutable else {}

        def wrapped(host):
            if id(host) in changed:
                return changed[id(host)]
            return self._place(host) if ends_on_device and func.overloadpacket is not aten.copy_ else host

        result = _mapped(wrapped, result)
        if torch.Tag.inplace_view in func.tags:  # Such as unsqueeze_, after which the wrapper's shape is stale.
            return return_and_correct_aliasing(func, args, kwargs, result)
        return result

    def _check_devices(self, func, args, kwargs, tensors, ends_on_device):
        operator = func.overloadpacket
        if operator is aten._to_copy:
            self._copy(args[0], ends_on_device, kwargs.get("non_blocking", False))
        elif operator is aten.copy_:
            self._copy(args[1], isinstance(args[0], OnDevice), kwargs.get("non_blocking", any(args[2:])))
        elif operator in _INDEXING and isinstance(args[0], OnDevice):
            indices = [each for each in args[1] if each is not None]
            if any(each.dtype == torch.bool or not isinstance(each, OnDevice) for each in indices):
                self.wait(f"{operator} by a mask or by the host's indices")
        elif any(isinstance(each, OnDevice) for each in tensors) and kwargs.get("device") is None:
            writes_to_host = func._schema.is_mutable and not isinstance(tensors[0], OnDevice)
            # The host's scalars are allowed, as they travel among a kernel's arguments.
            if writes_to_host or any(each.ndim and not isinstance(each, OnDevice) for each in tensors):
                raise RuntimeError(f"{func} at {_source_line()} found at least two devices, {self.device} and cpu")
        unsized_repeat = func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
        if operator in _READS_VALUES or unsized_repeat:
            self.wait(operator)

    def _copy(self, source, to_device, non_blocking):
        if isinstance(source, OnDevice) == to_device:
            return
        if non_blocking and self.card.type == "mps":
            raise RuntimeError(f"{_source_line()}: on MPS, a copy that does not block can read freed data")
        if not non_blocking:
            self.wait("a copy to the device" if to_device else "a copy to the host")

    def _place(self, host):
        """Put a result on the device."""
        if self.card.type == "mps" and host.dtype in _DOUBLES:
            raise TypeError(f"{_source_line()}: the MPS framework doesn't support float64")
        storage = host.untyped_storage()
        if id(storage) not in self.storages:
            if self.memory + storage.nbytes() > self.memory_fraction * self.card.memory:
                if self.card.type == "mps":
                    raise RuntimeError("MPS backend out of memory")
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.storages.add(id(storage))
            self.memory += storage.nbytes()
            self.peak_memory = max(self.peak_memory, self.memory)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        return OnDevice(host, self.device)

    def _free(self, key, size):
        self.storages.discard(key)
        self.memory -= size


def _host(tensor):
    return tensor.host if isinstance(tensor, OnDevice) else tensor


def _mapped(function, value):
    """Apply a function to the tensors in an operator's arguments or results. It is much quicker than a pytree."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, each) for each in value])
    return value


def _tensors_in(values):
    found = []
    _mapped(found.append, values)
    return found


def _source_line():
    """The innermost line of lehr that is running."""
    frame = sys._getframe()
    while frame is not None:
        if (module := frame.f_globals.get("__name__", "")).startswith("lehr."):
            return f"{module}:{frame.f_lineno}"
        frame = frame.f_back
    return "outside lehr"
