"""Split a batch between groups of CPU threads.

Threads that compute the same window synchronize after every layer, and idle while Python runs
between layers. Groups that each compute different windows do not wait for each other.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch
from torch import Tensor

from deepscan.models.base import ModelOutput

#: Each group holds a window's activations, which for DeepForest's network are about 200 MB.
_MAX_GROUP_COUNT = 4


def get_thread_group_count() -> int:
    """Return the largest allowed number of groups that divides torch's thread count."""
    thread_count = torch.get_num_threads()
    return max(count for count in range(1, _MAX_GROUP_COUNT + 1) if thread_count % count == 0)


def create_torch_thread_pool(worker_count: int, threads_per_worker: int) -> ThreadPoolExecutor:
    """Start a thread pool in which each worker has its own limit on torch's intra-op threads.

    The thread count of the calling thread, and of threads started later, is unchanged.
    """
    pool = ThreadPoolExecutor(worker_count, "deepscan-group")
    original_thread_count = torch.get_num_threads()
    # The barrier makes each worker take exactly one of the initialization tasks.
    barrier = Barrier(worker_count)

    def initialize_worker(_: int) -> None:
        # torch initializes a thread lazily on its first call, which would undo the setting below.
        torch.get_num_threads()
        torch.set_num_threads(threads_per_worker)
        barrier.wait()

    list(pool.map(initialize_worker, range(worker_count)))
    # The most recent call in any thread also sets the default for new threads.
    torch.set_num_threads(original_thread_count)
    return pool


class ThreadGroups:
    """A pool of workers that each use an equal fraction of torch's intra-op threads."""

    def __init__(self) -> None:
        self.group_count = get_thread_group_count()
        threads_per_group = torch.get_num_threads() // self.group_count
        self._pool = create_torch_thread_pool(self.group_count, threads_per_group)

    def run_batch(self, network: Callable[[Tensor], ModelOutput], images: Tensor) -> ModelOutput:
        """Compute `network(images)`, with one shard of the batch for each group.

        Args:
            network: A thread-safe callable that returns a tensor or a list, with one entry for
                each image.
            images: N x C x H x W. With fewer images than groups, the calling thread runs them.
        """
        if self.group_count == 1 or len(images) < self.group_count:
            return network(images)

        @torch.inference_mode()  # The mode is thread-local.
        def run_shard(shard: Tensor) -> ModelOutput:
            return network(shard)

        shard_outputs = list(self._pool.map(run_shard, images.tensor_split(self.group_count)))
        tensors = [output for output in shard_outputs if isinstance(output, Tensor)]
        if tensors:
            return torch.cat(tensors)
        return [image_output for output in shard_outputs for image_output in output]
