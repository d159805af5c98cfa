"""The estimate of memory beside what the device has free: whether the run fits, and how large a pass can be."""

import gc

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.engine.config import schema
from forktune.engine.distributed.micro_batches import WEIGHTS_ADVICE
from forktune.engine.distributed.process_group import Cluster
from forktune.engine.loading.memory import Estimate
from forktune.models.device import free_memory_bytes

_CPU_TOKENS = 512  # enough to keep a CPU's matrix products busy; more only takes memory
_LEAST_CUDA_TOKENS = 1024
_MOST_CUDA_TOKENS = 16384


def least_free_bytes(cluster: Cluster) -> int:
    """Return the free memory of the fullest device, so that all ranks decide alike."""
    if cluster.device.type == "cuda":
        gc.collect()  # an earlier run of this process may still hold its weights
    return -cluster.all_reduce_max(-free_memory_bytes(cluster.device))


def compare(needs: Estimate, longest_tokens: int, free_bytes: int, cluster: Cluster) -> None:
    """Stop a run that cannot fit a GPU, and warn of one that may not.

    The weights' bytes are certain, and the activations' are rough. A CPU may swap, and frozen weights stay on disk.
    """
    on_gpu = cluster.device.type == "cuda"
    free = f"{_gib(free_bytes)} of {'the GPU' if on_gpu else 'the machine'}'s memory is free"
    if needs.held > free_bytes:
        problem = f"The models and the optimizer need about {_gib(needs.held)}, and {free}. {WEIGHTS_ADVICE}"
        if on_gpu:
            raise InputError(f"{problem} `forktune check` shows the parts.")
        log.warning(problem)
        return
    with_longest = needs.fixed + longest_tokens * needs.per_token
    if on_gpu and with_longest > free_bytes:
        log.warning(
            f"The longest row, of {longest_tokens} tokens, may not fit: the run would need about {_gib(with_longest)}, "
            f"and {free}. Set train.gradient_checkpointing=true, or a lower data.max_length."
        )


def token_budget(train: schema.Train, needs: Estimate, free_bytes: int, on_gpu: bool) -> int:
    """Return the tokens of a pass. With `auto`, half of the GPU memory that is left goes to activations."""
    if train.micro_batch_tokens != "auto":
        return train.micro_batch_tokens
    if not on_gpu:
        return _CPU_TOKENS
    fitting = int((free_bytes - needs.fixed) / 2 / needs.per_token)
    return min(_MOST_CUDA_TOKENS, max(_LEAST_CUDA_TOKENS, fitting))


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
