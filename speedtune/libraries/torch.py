"""Load with torch's own `DataLoader`."""

from typing import ClassVar

from speedtune.batches.plan import Plan, Route
from speedtune.config import Config
from speedtune.libraries.protocol import Folder, Knobs, Library, Reader
from speedtune.libraries.shared.pack import PackFormat, from_pack_or_source
from speedtune.libraries.shared.streams import StreamReader
from speedtune.libraries.shared.workers import KNOBS, START_METHOD, PoolReader, pool_knobs


class Torch(Library):
    name = "torch"
    module = "torch"
    distributions = ("torch",)
    install = "pip install torch"
    layouts = ("source", "decoded", "encoded")
    format = PackFormat()
    reads_s3 = True
    knobs: ClassVar[Knobs] = {"transform": ("batch", "sample"), **KNOBS}
    pixel_knobs = ("transform",)
    native = ("stream",)
    runs_worker_init = honours_timeout = honours_start_method = True

    def knobs_for(self, plan: Plan) -> Knobs:
        """Offer `transform` only if speedtune reads the source. Its choice "sample" is the user's loader as it is."""
        has_a_choice = plan.route not in (Route.DATASET, Route.STREAM) and plan.config.layout == "source"
        ways = self.knobs["transform"] if plan.start_method == START_METHOD else ("sample",)
        return {**({"transform": ways} if has_a_choice else {}), **pool_knobs(plan)}

    def uses_engine(self, config: Config) -> bool:
        return config.options.get("transform") != "sample"

    def open(self, plan: Plan, copy: Folder | None) -> Reader:
        return StreamReader(plan) if plan.route is Route.STREAM else PoolReader(from_pack_or_source(plan, copy), plan)
