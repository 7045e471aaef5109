"""A stand-in for a GPU: a torch device of its own, whose tensors lie in the host's memory.

Every operation runs torch's CPU kernel, after the checks that CUDA makes: operands share a device,
and NumPy cannot read them. Sparse products must keep cuSPARSE's rules. Exchanges still go through
gloo, but as with NCCL nothing arrives before `wait`, and what is being sent must not change.

torch cannot forget a device, so `install` is for processes that end with the test.
"""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves

from pyg_neutron.kernels.cuda import compiler

NAME = "standin"
aten, CPU = torch.ops.aten, DispatchKeySet(DispatchKey.CPU)
waits = []  # The operations so far that would have made the host wait for a GPU.
launches = []  # All operations so far.

_INDEXED = ("index", "index_put_", "_index_put_impl_")  # Their indices may be on the CPU.
_WAITING = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount")


def is_there(x):
    return isinstance(x, Tensor) and x.device.type == NAME


def _alias(x, empty):
    storage = x.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), empty.device, storage.nbytes()
    )
    alias.owner = storage
    return _set(empty, alias, x.storage_offset(), x.shape, x.stride())


def _set(x, *layout):
    return aten.set_.source_Storage_storage_offset.redispatch(CPU, x, *layout)


def on_host(x):
    """The same memory as a CPU tensor."""
    return _alias(x, torch.empty(0, dtype=x.dtype)) if is_there(x) else x


def on_device(x):
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        return x
    return _alias(x, torch._C._acc.create_empty_tensor((0,), x.dtype))


def require_there(name, *values):
    for x in tree_leaves(values):
        if isinstance(x, Tensor) and x.layout == torch.strided and x.dim() and not is_there(x):
            raise RuntimeError(f"{name} got tensors on {NAME} and on {x.device}")


def _each(change, x):
    return type(x)([_each(change, y) for y in x]) if isinstance(x, list | tuple) else change(x)


def _run(op, *args, **kwargs):
    name, device, given, mixed = op.overloadpacket.__name__, kwargs.get("device"), {}, []

    def unwrap(x):
        if is_there(x):
            host = on_host(x)
            given[id(host)] = (x, host)
            return host
        if isinstance(x, Tensor) and x.dim():
            mixed.append(x)
        return torch.device("cpu") if isinstance(x, torch.device) else x

    def wrap(x):
        if id(x) in given:
            return given[id(x)][0]
        return x if name == "copy_" or (device and device.type == "cpu") else on_device(x)

    inputs, options = _each(unwrap, args), {key: _each(unwrap, x) for key, x in kwargs.items()}
    launches.append(name)
    if name in _INDEXED and any(x is not None and x.dtype == torch.bool for x in args[1]):
        waits.append(name)  # It counts the mask first.
    if name in _INDEXED:
        require_there(op, args[0], args[2:])
    elif mixed and name not in ("copy_", "_to_copy"):
        require_there(op, mixed)
    if name in _WAITING or mixed or (name == "_to_copy" and device and device != args[0].device):
        waits.append(name)
    for x, host in given.values():
        if x.numel() == 0 and any(x is out for out in kwargs.values()):  # It may be resized.
            _set(host, torch.UntypedStorage(), 0, x.shape, x.stride())
    # Python gets a number where torch had wrapped one in a tensor.
    number = name.startswith(("bitwise", "remainder")) and not isinstance(args[-1], Tensor)
    result = (op.overloadpacket if number else op)(*inputs, **options)
    for x, host in given.values():
        if x.shape != host.shape:
            _set(x, on_device(host).untyped_storage(), 0, host.shape, host.stride())
    return _each(wrap, result)


def _resize(x, size, memory_format=None):
    new = on_device(torch.empty(size, dtype=x.dtype))
    return x if x.shape == new.shape else _set(x, new.untyped_storage(), 0, size, new.stride())


def _kernels():
    library = torch.library.Library("aten", "IMPL")
    views = ("as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to", "view_as_real")
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        base, _, overload = name.partition(".")
        native = torch._C._dispatch_has_kernel_for_dispatch_key(full, "CPU")
        implicit = torch._C._dispatch_has_kernel_for_dispatch_key(full, "CompositeImplicitAutograd")
        if space != "aten" or not (native or base in ("copy_", "_to_copy")) or implicit:
            continue
        op = getattr(getattr(aten, base), overload or "default")
        if base in views:
            run = lambda *args, op=op, **kwargs: op.redispatch(CPU, *args, **kwargs)  # noqa: E731
        else:
            run = lambda *args, op=op, **kwargs: _run(op, *args, **kwargs)  # noqa: E731
        library.impl(name, _resize if base == "resize_" else run, "PrivateUse1")
    return library


def _sparse():
    """torch has no sparse tensors for such a device, so they are the CPU's."""
    make, addmm, sampled = torch.sparse_csr_tensor, torch.addmm, torch.sparse.sampled_addmm

    def aligned(*tensors):
        require_there("cuSPARSE", tensors)
        assert all(x.data_ptr() % 16 == 0 for x in tensors), "cuSPARSE got a misaligned array"
        return map(on_host, tensors)

    def csr(*args, **options):
        if not any(map(is_there, args)):
            return make(*args, **options)
        # torch's invariants include that no entry is repeated.
        return make(*aligned(*args[:3]), *args[3:], check_invariants=True)

    def product(input, a, x, **options):
        if a.layout == torch.strided or not is_there(x):
            return addmm(input, a, x, **options)
        input, x, out = aligned(input, x, options["out"])
        addmm(input, a, x, out=out)
        return options["out"]

    def sample(a, left, right):
        if not is_there(left):
            return sampled(a, left, right)
        values = on_device(sampled(a, *aligned(left, right)).values())
        return SimpleNamespace(values=lambda: values)

    torch.sparse_csr_tensor, torch.addmm, torch.sparse.sampled_addmm = csr, product, sample


def _triton():
    """Triton's interpreter is too slow for most uses, so kernels take their forms in torch."""
    compiler.has_triton = lambda: False


@contextmanager
def triton_kernels():
    """Launches Triton's kernels, and lists them. Only a fingerprint's are computed."""
    import triton

    kind = triton.runtime.jit.KernelInterface
    start = kind.__getitem__

    def interpret(kernel, grid):
        def run(*args, **options):
            require_there(kernel.fn.__name__, args)
            launches.append(kernel.fn.__name__)
            if kernel.fn.__name__ == "fold_kernel":
                start(kernel, grid)(*map(on_host, args), **options)

        return run

    with (
        mock.patch.object(compiler, "has_triton", lambda: True),
        mock.patch.object(kind, "__getitem__", interpret),
    ):
        yield
    assert not compiler.failures


class _Exchange:
    def __init__(self, start, out, x, *args, **kwargs):
        self.out, self.x, self.sent, self.arriving = out, x, x.clone(), torch.empty_like(out)
        self.work = start(self.arriving, self.sent, *args, **kwargs)
        self.is_completed = self.work.is_completed
        out.fill_(255)  # NaN in every floating-point type.

    def wait(self):
        if self.x is not None:
            self.work.wait()
            assert torch.equal(self.x, self.sent), "a buffer changed while it was being sent"
            self.out.copy_(self.arriving)
            self.x = None


def _collectives():
    exchange = dist.all_to_all_single

    def all_to_all(out, x, *args, **kwargs):
        assert out.device == x.device, f"an exchange from {x.device} to {out.device}"
        if not is_there(x):
            return exchange(out, x, *args, **kwargs)
        return _Exchange(exchange, on_host(out), on_host(x), *args, **kwargs)

    dist.all_to_all_single = all_to_all
    for name in ("all_reduce", "broadcast"):
        run = getattr(dist, name)
        setattr(dist, name, lambda x, *args, run=run, **kwargs: run(on_host(x), *args, **kwargs))


def pretend_gpus(uuids):
    """Makes torch report these GPUs, and take "nccl" for a backend. gloo still does the work.

    The result's `put(index)` stands for a tensor that is moved to that GPU.
    """
    gpus = SimpleNamespace(current=0, started=False, filled=set(), backend=None)
    gpus.put = lambda index: vars(gpus).update(started=True, filled={*gpus.filled, index})
    torch.cuda.device_count = lambda: len(uuids)
    torch.cuda.is_initialized = lambda: gpus.started
    torch.cuda.current_device = lambda: gpus.current
    torch.cuda.set_device = lambda index: vars(gpus).update(started=True, current=index)
    torch.cuda.memory_allocated = lambda index: 512 * (index in gpus.filled)
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=uuids[index])
    torch.cuda.synchronize = lambda: None
    start = dist.init_process_group

    def init_process_group(backend, **options):
        gpus.backend = {"nccl": "cuda:nccl", "gloo": "cpu:gloo,cuda:gloo"}.get(backend, backend)
        start("gloo", **options)

    dist.init_process_group, dist.is_nccl_available = init_process_group, lambda: True
    dist.get_backend_config = lambda group=None: gpus.backend
    return gpus


@cache
def install():
    """Returns the device."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.autograd.set_multithreading_enabled(False)
    install.library = _kernels()
    _sparse(), _triton(), _collectives()
    return torch.device(NAME, 0)
