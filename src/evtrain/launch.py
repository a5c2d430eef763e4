"""This process's place in a job, as far as it is known before a verb runs. It needs no torch."""

import os
import sys


def _place() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def is_one_of_several() -> bool:
    return _place()[1] > 1


def own_rank() -> int:
    return _place()[0] if is_one_of_several() else 0
