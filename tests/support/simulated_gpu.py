"""A stand-in for a GPU that counts what would cross to the host, and who would wait for it.

Its tensors are ordinary ones with a mark, so the results are real. It shows what Reprise asks of CUDA, and
nothing about how CUDA answers: that is for tests/gpu.
"""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from rank_runtime.capture.trees import leaves
from rank_runtime.distributed import cuda

GPU = torch.device("cuda", 0)
_ANSWERS = {"is_cuda": True, "is_cpu": False, "device": GPU}
_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_GLOBAL_MODE, _RELAXED_MODE = 0, 2


def on_gpu(tensor):
    tensor.is_on_simulated_gpu = True
    return tensor


def _is_on_gpu(value):
    return getattr(value, "is_on_simulated_gpu", False)


class SimulatedGpu(TorchFunctionMode):
    """A torch function mode that treats the tensors marked by `on_gpu` as a GPU's, and counts copies and waits."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.bytes_to_host = self.num_waits = self.largest_result_bytes = 0
        self.pinned = {}
        self.calls_from_other_threads = []
        """Pairs of a call's name and whether it would have invalidated a CUDA graph capture."""
        self.is_capturing = False
        self._thread = threading.local()
        stream = SimpleNamespace(synchronize=lambda: self._call("synchronize"))
        runtime = SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self._unregister)
        for name, stand_in in {
            "Event": lambda **_: SimpleNamespace(record=lambda _: None, synchronize=stream.synchronize),
            "current_stream": lambda _device: stream,
            "is_current_stream_capturing": lambda: self.is_capturing,
            "device": nullcontext,
            "cudart": lambda: runtime,
            "get_rng_state": lambda _device: torch.zeros(16, dtype=torch.uint8),
            "set_rng_state": lambda *_: None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(cuda, "_exchange_capture_mode", lambda: self._exchange_mode)

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        sources = [leaf for leaf in leaves([list(args), kwargs]).values() if _is_on_gpu(leaf)]
        if name == "__get__" and sources and function.__self__.__name__ in _ANSWERS:
            return _ANSWERS[function.__self__.__name__]
        target = args[1] if name == "to" and isinstance(args[1], str | torch.device) else kwargs.get("device")
        stays = target == GPU or (bool(sources) and target is None and name not in _READS)
        if name == "copy_" and not _is_on_gpu(args[0]):
            stays = False
        if sources and not stays and target != "meta":
            self.bytes_to_host += sources[0].nbytes
            self.num_waits += not kwargs.get("non_blocking")
        if name == "cpu" or (name == "to" and target is not None):
            result = args[0].clone()
        else:
            result = function(*args, **kwargs | ({"device": "cpu"} if target == GPU else {}))
        for leaf in leaves(result).values() if stays else ():
            if isinstance(leaf, torch.Tensor):
                on_gpu(leaf)
                if leaf.untyped_storage().data_ptr() not in {
                    each.untyped_storage().data_ptr() for each in sources
                }:
                    self.largest_result_bytes = max(self.largest_result_bytes, leaf.nbytes)
        return result

    def _call(self, name):
        if threading.current_thread() is threading.main_thread():
            self.num_waits += 1
        else:
            is_exempt = getattr(self._thread, "mode", _GLOBAL_MODE) == _RELAXED_MODE
            self.calls_from_other_threads.append((name, not is_exempt))

    def _exchange_mode(self, mode):
        mode[0], self._thread.mode = getattr(self._thread, "mode", _GLOBAL_MODE), mode[0]

    def _register(self, address, num_bytes, _flags):
        self._call("pin")
        self.pinned[address] = num_bytes
        return 0

    def _unregister(self, address):
        self._call("unpin")
        del self.pinned[address]
