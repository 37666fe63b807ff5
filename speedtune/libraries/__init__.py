"""The loading libraries, behind one protocol. A plug-in builds on the names exported here, which are provisional."""

from speedtune.batches.batchers import batcher_for
from speedtune.batches.contents import Chunk, Contents
from speedtune.batches.plan import Plan, Task
from speedtune.libraries.protocol import Format, Library, Reader

__all__ = ["Chunk", "Contents", "Format", "Library", "Plan", "Reader", "Task", "batcher_for"]
