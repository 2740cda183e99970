"""Under `torchrun` or `accelerate launch`, rank 0 does the whole job, and the others join it only to train."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

_group: Any = None


def count() -> int:
    """The number of processes that train together."""
    return int(os.environ.get("WORLD_SIZE", "1")) if _group else 1


@contextmanager
def leading() -> Iterator[bool]:
    """True on rank 0. Any other rank gets False, once rank 0 has left this block."""
    global _group
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or _group:
        yield True
        return
    import torch
    from torch import distributed

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    _group = distributed.new_group(backend="gloo", timeout=timedelta(days=30))  # the wait for data can be long
    try:
        if distributed.get_rank() == 0:
            yield True
            _share(None)
        else:
            while call := _share(None):
                call[0](*call[1])
                distributed.barrier(_group)
            yield False
    finally:
        # A group's threads that outlive the interpreter can abort a process whose work is done.
        distributed.destroy_process_group(_group)
        _group = None


def everywhere(function: Callable[..., None], *arguments: Any) -> None:
    """Call `function` on every rank."""
    if not _group:
        return function(*arguments)
    from torch import distributed

    _share((function, arguments))
    function(*arguments)
    distributed.barrier(_group)


def _share(message: Any) -> Any:
    from torch import distributed

    box = [message]
    distributed.broadcast_object_list(box, src=0, group=_group)
    return box[0]
