"""This process's place in a job, as far as it is known before a verb runs. It needs no torch."""

import os
import sys


def own_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK", 0)) if "WORLD_SIZE" in os.environ else 0
