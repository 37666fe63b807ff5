"""What a library is asked to load: a job's description, and what has been found out about its data."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from speedtune.cache.store import Cache
from speedtune.engines.protocol import Engine
from speedtune.engines.registry import get_engine
from speedtune.errors import SpeedtuneError, UnsupportedError
from speedtune.libraries.checksums import Checksums
from speedtune.libraries.held import HeldByUserCode
from speedtune.pipeline.default import describe
from speedtune.pipeline.readers import with_augmentations
from speedtune.pipeline.spec import JobSpec
from speedtune.pipeline.stages import Pipeline, Stage
from speedtune.reuse.findings import FIXED, READS, TRANSFORMS, Findings, TrialTable
from speedtune.reuse.stock import Transformed, may_begin_fixed
from speedtune.sources.base import ImageSource, ReadableSource, SampleBound, Survey
from speedtune.sources.encoded import EncodedSource

if TYPE_CHECKING:
    from speedtune.libraries.shared.reusing import Reuse


@dataclass(frozen=True, eq=False)
class Job(JobSpec):
    """Asking it never reads or copies data. `cache.materialize` does that, and gives a job that knows more."""

    cache: Cache
    max_disk: int | None = None
    full_count: int | None = None
    """In trials on a sample of a large dataset: that dataset's size."""
    sample_bound: SampleBound | None = None
    surveyed: Survey | None = None
    frozen: "Job | str | None" = None
    """For an opaque dataset: the job on its snapshot or on a view of its images, or why none could be made."""
    parent: "tuple[Job, np.ndarray] | None" = None
    """For a `Subset` whose copies may be those of its whole dataset: the job on that, and the subset's rows."""
    own_shards: bool = False
    """Whether it must not read its parent's shards, which give another order than a loaded state had."""
    engine_name: str | None = None
    """As the setting names it."""
    findings: Findings | None = None
    """For an opaque dataset that has been probed."""
    trial_table: TrialTable | None = None
    reuse: "Reuse | None" = None
    """In an open loader whose setting reuses the dataset's work."""
    checksums: Checksums | None = None
    """In an open loader that reads a copy."""

    def updated(self, **changes: Any) -> "Job":
        """For changes that leave the samples and the pipeline as they are, and so all that was worked out of them."""
        twin = copy.copy(self)
        vars(twin).update(changes)
        if isinstance(self.frozen, Job) and (shared := changes.keys() & {"device", "engine_name"}):
            vars(twin)["frozen"] = self.frozen.updated(**{name: changes[name] for name in shared})
        return twin

    @property
    def engine(self) -> Engine:
        return get_engine(self.engine_name)

    @property
    def runs_user_code(self) -> bool:
        """Such code draws from global generators and may not be thread-safe, so it never runs in threads."""
        if self.source.images is None or self.transforms_pairs or self.collate or self.engine.runs_user_code:
            return True
        return bool(self.engine.translate(self.pipeline).unknown)

    @property
    def start_method(self) -> str:
        """Workers are forked, unless they run code for which the user has chosen another way."""
        runs_theirs = self.has_user_code or self.loader_options.worker_init
        return self.loader_options.start_method if runs_theirs else "fork"

    @property
    def records_calls(self) -> bool:
        """Whether the engine does the work on pixels that the user's steps ask for."""
        return self.engine.augments and self.source.images is not None and self.runs_user_code

    @property
    def may_reuse(self) -> bool:
        source = self.source
        is_refused = not source.allows_reuse or bool(self.findings and self.findings.is_refused)
        is_refused |= self.start_method != "fork"
        if source.is_opaque or is_refused:
            return not (source.reads_batches or is_refused)
        is_local = source.images and not source.has_boxes and (source.files is None or source.format == "files")
        return bool(is_local and not source.remote and may_begin_fixed(with_augmentations(self.pipeline)))

    def may_reuse_in(self, layout: str | None) -> bool:
        return layout == "source" and self.may_reuse

    @cached_property
    def reused_dataset(self) -> Any:
        """A stock one includes the transform."""
        if self.source.is_opaque or self.transform is None:
            return self.source.own_dataset
        return Transformed(self.images.updated(unpacked_from=None, own_loader=None, wrapper=None), self.transform)

    @property
    def user_code(self) -> tuple[Any, ...]:
        return self.reused_dataset, self.transform, self.collate

    @cached_property
    def held(self) -> HeldByUserCode:
        code = [self.source.own_dataset if self.source.is_opaque else None, self.transform, self.collate]
        code += [self.source.target_transform] if self.source.target_transform else []
        return HeldByUserCode(code if self.has_user_code or self.source.target_transform else [])

    @property
    def ways_to_reuse(self) -> list[str]:
        means = self.findings.means if self.findings and self.may_reuse else []
        if means == [READS] and self.source.is_stream and self.findings and self.findings.swaps:
            return [READS, TRANSFORMS]  # it may turn out to be too long to keep
        return means if self.source.is_opaque else [each for each in means if each == FIXED]

    def disk_budget(self) -> int:
        return self.cache.free_bytes() // 2 if self.max_disk is None else self.max_disk

    @property
    def pins_for_the_user(self) -> bool:
        """Their loader pinned its batches, and their own code sends those to the GPU."""
        return self.loader_options.pin_memory and self.device == "cpu" and torch.cuda.is_available()

    @property
    def images(self) -> ImageSource:
        if self.source.images is None:
            raise UnsupportedError(self.why_not_native())
        return self.source.images

    @property
    def files(self) -> EncodedSource:
        if self.source.files is None:
            raise UnsupportedError(self.why_not("encoded"))
        return self.source.files

    @property
    def readable(self) -> ReadableSource:
        return self.source.records or self.images

    def part(self, indices: np.ndarray) -> "Job":
        """The same job on some of its samples, with the same steps applied at conversion if those are settled."""
        surveyed = self.surveyed and self.surveyed.take(indices)
        part = replace(self, source=self.readable.take(indices), surveyed=surveyed, parent=None)
        vars(part).update({"_split": self._split} if self.surveyed else {})
        return part

    @property
    def scale(self) -> float:
        """How many times larger the whole dataset is."""
        return (self.full_count or 1) / len(self.source) if self.full_count else 1.0

    def at(self, layout: str | None) -> "Job":
        """The job as a library sees it in this layout. Copies of an opaque dataset are made from `frozen`."""
        if layout in (None, "source") or not self.source.is_opaque:
            return self
        if not isinstance(self.frozen, Job):
            raise UnsupportedError(self.why_not("decoded"))
        return self.frozen

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.frozen, Job)

    @property
    def is_seen_through(self) -> bool:
        """Whether its copies hold the images that its opaque dataset reads, and not that dataset's samples."""
        return self.is_frozen and not self.source.key_options.get("convert")

    @property
    def survey(self) -> Survey:
        if self.surveyed is None:
            raise SpeedtuneError(f"The sizes of the images in {self.images.label} have not been read yet.")
        return self.surveyed

    @cached_property
    def digest(self) -> str:
        if (files := self.source.files) and not files.scale_16_bit and not self.survey.has_16_bit:
            # It changes no pixel, so a dataset shares the copies of its folder.
            return files.updated(scale_16_bit=True).digest()
        return self.readable.digest()

    @cached_property
    def sample_keys(self) -> np.ndarray | None:
        """None for a trial's sample, whose copy stands alone."""
        return self.readable.sample_keys() if self.scale == 1 else None

    @property
    def pipeline_in_words(self) -> str:
        return "inside your Dataset" if self.source.is_opaque and self.transform is None else describe(self.transform)

    @cached_property
    def _split(self) -> tuple[Stage, Pipeline]:
        if self.transforms_pairs or self.source.images is None:
            return Stage(self.pipeline.first.takes, self.pipeline.first.takes), self.pipeline
        return self.pipeline.split(np.unique(self.survey.sizes, axis=0))

    @property
    def applied_once(self) -> Stage:
        """The steps that a decoded copy has behind it."""
        return self._split[0]

    @cached_property
    def decoded_sizes(self) -> np.ndarray:
        return self.applied_once.sizes_after(self.survey.sizes)

    def pipeline_for(self, layout: str | None) -> Pipeline:
        """What is left to do to images read from this layout."""
        return self._split[1] if layout == "decoded" else self.pipeline

    def sizes_in(self, layout: str | None) -> np.ndarray:
        return self.decoded_sizes if layout == "decoded" else self.survey.sizes

    def holds_pixels(self, layout: str | None) -> bool:
        """Whether a sample in this layout is an array. If not, it is bytes."""
        return layout == "decoded" and self.source.images is not None

    def bytes_in(self, layout: str | None) -> np.ndarray:
        """How much each sample takes in this layout."""
        if self.holds_pixels(layout):
            return self.decoded_sizes.prod(axis=1) * self.images.channels
        return (self.source.records or self.files).file_sizes

    @cached_property
    def output_sizes(self) -> np.ndarray:
        """The distinct heights and widths that the pipeline's first stage gives."""
        return np.unique(self.pipeline.first.sizes_after(np.unique(self.survey.sizes, axis=0)), axis=0)

    def why_not(self, layout: str) -> str | None:
        """Why no library can have this source in this layout."""
        if layout != "source" and self.start_method != "fork":
            return self.why_not_forked()
        if layout != "source" and self.source.is_opaque and not isinstance(self.frozen, Job):
            return self.source.why_no_copy or self.frozen or "the Dataset has not been copied"
        if layout == "encoded" and self.source.files is None:
            return "the source is arrays or samples, with no files to keep encoded"
        return None

    def why_not_forked(self) -> str:
        return f"it forks its workers, and your DataLoader's multiprocessing_context is {self.start_method!r}"

    def why_not_native(self) -> str | None:
        """Why a library that runs no Python cannot run this pipeline."""
        if self.source.images is None:
            return f"it cannot run the Dataset's code: {self.source.why}" if self.source.is_opaque else self.source.why
        if unknown := [*self.pipeline.unknown, *(["your collate_fn"] if self.collate else [])]:
            return f"it cannot run {', '.join(unknown)}, which only your own Python can"
        if self.loader_options.batch_sampler is not None:
            return "its batches have one size, and your batch_sampler's may not"
        if self.pipeline.first.gives == "pil":
            return "the transform does not end in a tensor"
        if len(self.output_sizes) > 1:
            return "it stacks a batch, and the transform does not give images of one size"
        return None
