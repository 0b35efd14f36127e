"""The worker processes that `torchrun` or `accelerate launch` started for one study.

Workers pass their results through the run folder. They need only a barrier, and a broadcast of the
folder's path.

accelerate's `PartialState` does not fit. It is one state for the whole process, so asking it for
Gloo (`cpu=True`) would also move a user's own `Accelerator` to the CPU. It keeps the backend and
the timeout of a process group that already exists, and accelerate broadcasts objects with pickle.
"""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# A worker may wait at a barrier while another runs a whole stage, which can take hours.
_TIMEOUT = timedelta(days=7)
# PATH_MAX on Linux. Every worker must know the size of a broadcast in advance.
_MAX_PATH_BYTES = 4096


@dataclass(frozen=True)
class Workers:
    """This process's rank, the number of workers, and their process group."""

    rank: int = 0
    world_size: int = 1
    group: Any = None

    @property
    def is_main(self) -> bool:
        """Whether this is the main process, which holds the lock and writes the final tables."""
        return self.rank == 0

    def split(self, work: Sequence[T]) -> Sequence[T]:
        """This process's part of the work."""
        return work[self.rank :: self.world_size]

    def largest_share(self, costs: Sequence[float]) -> float:
        """What the busiest worker has to do, when parts of these costs are split."""
        return max(sum(costs[rank :: self.world_size]) for rank in range(self.world_size))

    def barrier(self) -> None:
        """Block until every worker has reached this call."""
        if self.world_size > 1:
            dist.barrier(self.group)

    def broadcast_path(self, decide: Callable[[], str]) -> str:
        """Call `decide` in the main process only, and give every worker the path it returns."""
        path = decide() if self.is_main else ""
        if self.world_size == 1:
            return path
        # Sent as bytes, because torch broadcasts objects with pickle.
        padded = os.fsencode(path).ljust(_MAX_PATH_BYTES, b"\0")
        message = torch.tensor(list(padded), dtype=torch.uint8)
        dist.broadcast(message, src=0, group=self.group)
        return os.fsdecode(bytes(message.tolist()).rstrip(b"\0"))


@cache
def join_workers() -> Workers:
    """Connect to the other workers, if there are any. Later studies reuse the connection."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return Workers()
    # Gloo serves on any device, because the workers exchange no activations.
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_TIMEOUT)
        atexit.register(dist.destroy_process_group)
    # The default group may be the user's, with another backend and a short timeout.
    group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    return Workers(dist.get_rank(), dist.get_world_size(), group)


def worker_device() -> str | None:
    """This worker's GPU, if the launcher started several workers on this machine."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1 and torch.cuda.is_available():
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return None
