"""Loading libraries behind one protocol. These names are what an outside library builds on; they are provisional."""

from speedtune.libraries.batches import Batcher, Images
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Chunk, Format, Library, Reader, Task

__all__ = ["Batcher", "Chunk", "Format", "Images", "Job", "Library", "Reader", "Task"]
