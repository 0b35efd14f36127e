"""A simulated accelerator: the numbers are computed on the CPU, under CUDA's rules about devices.

Importing this module registers a device with torch for good, so tests use it in a process of
their own. The rules are:

- An operation refuses tensors from two devices, unless the one on the CPU is a scalar.
- A tensor on the CPU may index one on the accelerator, but not the other way round.
- A tensor on the accelerator cannot become a numpy array.

`copies` counts the transfers between the host and the accelerator, each of which would block.
"""

import functools
from collections import Counter

import torch
from torch.utils._device import _device_constructors
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated", 0)
aten = torch.ops.aten
_READING = {aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default}
_INDEXING = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}

#: By operation. Reading a value counts too, and so does each index that is on the host.
copies = Counter()


class OnAccelerator(torch.Tensor):
    """Says that it is on `DEVICE`, and keeps its numbers in the CPU tensor `host`."""

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=DEVICE, **layout
        )
        made.host = host
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"OnAccelerator({self.host})"

    def tolist(self):
        copies["tolist"] += 1
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def numpy(self, *, force=False):
        if force:
            return self.host.numpy(force=True)
        raise TypeError(f"can't convert {DEVICE} device type tensor to numpy.")

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        _check_devices(func, args, kwargs)
        stays = isinstance(args[0], cls) if func is aten.copy_.default else True
        if kwargs.get("device") is not None:
            stays, kwargs["device"] = torch.device(kwargs["device"]).type == DEVICE.type, "cpu"
        copies[func.__name__] += _count_copies(func, args, stays)
        given = {id(x.host): x for x in _tensors(args, kwargs) if isinstance(x, cls)}
        result = func(*_map(_host, args), **{name: _map(_host, x) for name, x in kwargs.items()})
        if not stays:
            return result
        in_place = given if func._schema.is_mutable else {}
        return _map(lambda x: in_place[id(x)] if id(x) in in_place else cls(x), result)


# An operation takes tensors and flat lists of them. Walking those with torch's general `pytree`
# would take longer than the operation itself.
def _tensors(args, kwargs):
    for value in (*args, *kwargs.values()):
        for x in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(x, torch.Tensor):
                yield x


def _map(change, value):
    if isinstance(value, (list, tuple)):
        return type(value)([_map(change, x) for x in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _host(tensor):
    return getattr(tensor, "host", tensor)


def _count_copies(func, args, stays):
    if func in _INDEXING:
        return sum(torch.is_tensor(x) and not isinstance(x, OnAccelerator) for x in args[1])
    if func is aten.copy_.default:
        return int(isinstance(args[0], OnAccelerator) != isinstance(args[1], OnAccelerator))
    return int(func in _READING or not stays)


def _check_devices(func, args, kwargs):
    if func is aten.copy_.default:
        return
    if func in _INDEXING:
        if not isinstance(args[0], OnAccelerator):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the tensor"
            )
        args = args[2:]
    for x in _tensors(args, kwargs):
        if not isinstance(x, OnAccelerator) and x.ndim:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")


def _make(operation, *args, **kwargs):
    kwargs.pop("pin_memory", None)
    return OnAccelerator(operation(*args, **kwargs | {"device": "cpu"}))


def _copy(source, target, non_blocking=False):
    copies["copy"] += 1
    _host(target).copy_(_host(source))
    return target


# Operations that take no tensor of ours reach the device through the dispatcher.
_library = torch.library.Library("aten", "IMPL")
for _operation in [
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
]:
    _library.impl(_operation, functools.partial(_make, _operation), "PrivateUse1")
_library.impl("_copy_from", _copy, "PrivateUse1")


def _through_the_cpu(make):
    """These fill a tensor from Python's values without the dispatcher."""

    @functools.wraps(make)
    def made(data, *args, device=None, **kwargs):
        tensor = make(data, *args, **kwargs)
        return tensor if device is None else tensor.to(device)

    return made


# `with torch.device("meta")` looks the functions that it affects up once, and needs the originals.
_device_constructors()
torch.tensor, torch.as_tensor = map(_through_the_cpu, (torch.tensor, torch.as_tensor))
torch.random.fork_rng = functools.partial(torch.random.fork_rng, devices=[])
torch.autograd.set_multithreading_enabled(False)


def move(module):
    """Put a module's weights and buffers on the accelerator. Tied weights stay tied."""
    moved = {}
    for part in module.modules():
        for name, weight in part._parameters.items():
            if weight is not None:
                if weight not in moved:
                    there = OnAccelerator(weight.detach())
                    moved[weight] = torch.nn.Parameter(there, weight.requires_grad)
                part._parameters[name] = moved[weight]
        for name, buffer in part._buffers.items():
            if buffer is not None:
                part._buffers[name] = OnAccelerator(buffer)
    return module


def load_models_here():
    """Make `load_model` put what it loads on the accelerator, as it would on a GPU."""
    from anchorlens.models import loading

    read = loading.read_module
    loading.read_module = lambda *args: move(read(*args))
