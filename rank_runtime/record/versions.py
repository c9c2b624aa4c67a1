"""What each stored format's ranks did, where that decides their bits.

A resume or a rerun of a stored run behaves as its row says. A new run, a fork and a reduction take today's row.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Behaviour:
    """The defaults are today's."""

    fixes_ddp_buckets: bool = True
    """Otherwise `rt.data_parallel` is the stock DDP, which looks for unused parameters."""
    calls_loaders_own_iter: bool = True
    """Otherwise `rt.batches` ignores the `__iter__` of a DataLoader's subclass."""
    adapts_frameworks: bool = True
    """Otherwise no Trainer is resumed, no optimizer observed, and no Accelerator tracked."""
    fingerprints_all_state: bool = True
    """Otherwise only tensors have fingerprints, and those are computed on the host."""
    pins_nccl_algorithm: bool = True
    keeps_compile_cache: bool = True
    always_fills_memory: bool = False
    """If so, its configs lack `job.fill_uninitialized_memory`."""
    seeds_script_ranks_apart: bool = True
    """Otherwise all ranks of a script start from the same seed."""
    leaves_trainers_bits: bool = True
    """Otherwise a Trainer's batches are seeded as `rt.batches` does, and its DDP's buckets are fixed."""
    resumes_plain_loops: bool = True
    """Otherwise a script's own loop is only observed."""
    seeds_batches_on_gpu: bool = True
    """Otherwise what a loader of `rt.batches` draws on the GPU comes from the training's generator."""
    leaves_cuda_to_scripts: bool = True
    """Otherwise a script finds its rank's GPU set, and Accelerate takes one rank for distributed."""


_FORMAT_2 = Behaviour(
    seeds_script_ranks_apart=False,
    leaves_trainers_bits=False,
    resumes_plain_loops=False,
    seeds_batches_on_gpu=False,
    leaves_cuda_to_scripts=False,
)
BEHAVIOURS = {
    1: replace(
        _FORMAT_2,
        fixes_ddp_buckets=False,
        calls_loaders_own_iter=False,
        adapts_frameworks=False,
        fingerprints_all_state=False,
        pins_nccl_algorithm=False,
        keeps_compile_cache=False,
        always_fills_memory=True,
    ),
    2: _FORMAT_2,
    3: Behaviour(),
}
