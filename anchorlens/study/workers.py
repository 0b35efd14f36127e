"""The processes that `torchrun` or `accelerate launch` started for one study."""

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

# A process may have to wait out a peer's whole stage, which can take hours.
PATIENCE = timedelta(days=7)
LONGEST_PATH = 4096


@dataclass(frozen=True)
class Workers:
    """This process's place among its peers. Results travel through the run folder."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def leads(self) -> bool:
        """Whether this is the process that holds the lock and writes the final tables."""
        return self.rank == 0

    def share(self, work: Sequence[T]) -> Sequence[T]:
        """This process's part of the work."""
        return work[self.rank :: self.size]

    def wait(self) -> None:
        """Block until every process has come this far."""
        if self.size > 1:
            dist.barrier(self.group)

    def agree(self, decide: Callable[[], str]) -> str:
        """Have the leader decide on a path, and give every process its answer."""
        answer = decide() if self.leads else ""
        if self.size == 1:
            return answer
        # Plain bytes, since torch's way of broadcasting objects is pickle.
        padded = os.fsencode(answer).ljust(LONGEST_PATH, b"\0")
        message = torch.tensor(list(padded), dtype=torch.uint8)
        dist.broadcast(message, src=0, group=self.group)
        return os.fsdecode(bytes(message.tolist()).rstrip(b"\0"))


@cache
def join_workers() -> Workers:
    """Meet the other processes of a launch, if there are any. Later studies keep them."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return Workers()
    # Gloo, whatever the devices, since the processes exchange no activations.
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=PATIENCE)
        atexit.register(dist.destroy_process_group)
    group = dist.new_group(backend="gloo", timeout=PATIENCE)
    return Workers(dist.get_rank(), dist.get_world_size(), group)


def local_device() -> str | None:
    """The GPU that the launcher meant for this process, if it started several."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1 and torch.cuda.is_available():
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return None
