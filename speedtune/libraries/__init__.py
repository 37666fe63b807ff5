"""Loading libraries behind one protocol. These names are what an outside library builds on; they are provisional."""

from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Chunk, Format, Library, Reader, Task
from speedtune.libraries.shared.batches import Batcher, Images

__all__ = ["Batcher", "Chunk", "Format", "Images", "Job", "Library", "Reader", "Task"]
