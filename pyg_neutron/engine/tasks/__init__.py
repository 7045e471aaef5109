"""A chain of T and P tasks on different ranks, through which the nodes pass chunk by chunk.

Each task is a generator that draws chunks from the link before it and yields its own. Every rank
runs every generator, and yields `None` where the task is another rank's. So all ranks start the
same exchanges in the same order, and none waits for an exchange that it has not started.
"""

from .attention import Attend
from .chain import run_chain
from .links import Schedule, Side, Task
from .product import Multiply
from .transforms import Transforms

__all__ = ["Attend", "Multiply", "Schedule", "Side", "Task", "Transforms", "run_chain"]
