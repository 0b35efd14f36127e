"""The processes that `torchrun` or `accelerate launch` started for one study."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """This process's place among its peers. Results travel through the run folder."""

    rank: int = 0
    size: int = 1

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
            dist.barrier()

    def agree(self, decide: Callable[[], str]) -> str:
        """Have the leader decide, and give every process its answer."""
        answer = decide() if self.leads else ""
        if self.size == 1:
            return answer
        # Plain bytes, since torch's way of broadcasting objects is pickle.
        message = torch.tensor(list(answer.encode().ljust(4096, b"\0")), dtype=torch.uint8)
        dist.broadcast(message, src=0)
        return bytes(message.tolist()).rstrip(b"\0").decode()


@contextmanager
def join_team() -> Iterator[Team]:
    """Meet the other processes of a launch, if there are any."""
    if dist.is_available() and dist.is_initialized():
        yield Team(dist.get_rank(), dist.get_world_size())
    elif int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Team()
    else:
        # Gloo, since no tensors are exchanged; a long wait, since a peer's stage can take hours.
        dist.init_process_group("gloo", timeout=timedelta(days=7))
        try:
            yield Team(dist.get_rank(), dist.get_world_size())
        finally:
            dist.destroy_process_group()


def local_device() -> str | None:
    """The GPU that the launcher meant for this process, if it started several."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1 and torch.cuda.is_available():
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return None
