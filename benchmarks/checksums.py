"""What checking a copy costs: each library's steady rate with its checks, over its rate without them."""

from functools import partial

from common import Workload, alternate, files_of, parse_workloads, rate, ratio, row

import speedtune
from speedtune.libraries.registry import library_names, usable_versions


def loader_for(workload: Workload, library: str, *, checks: bool) -> object:
    setting = {"batch_size": workload.batch_size, "num_workers": 2, "options": {"engine": "compiled"}}
    config = speedtune.Config(library=library, layout="decoded", **setting)
    loader = speedtune.make_loader(workload.root, config, transform=workload.transform())
    if not checks:
        copy = loader.readers._copy
        copy._checksums, copy.held.has_changed, copy.held.is_untouched = None, lambda: False, lambda: True
        copy.version += 1  # A reader that is open already is then opened again, without its checks.
    for _ in loader:  # in which mapped samples are checked, once
        pass
    return loader


def main() -> None:
    workloads, arguments = parse_workloads(__doc__)
    row("Workload", "Library", "Samples/s", "With checks, over without")
    row(*["---"] * 4)
    for workload in workloads:
        for library in usable_versions(library_names()):
            with (
                loader_for(workload, library, checks=True) as ours,
                loader_for(workload, library, checks=False) as bare,
            ):
                pair = {"with": ours, "without": bare}
                runs = {
                    name: partial(rate, each, files_of(each, workload), arguments.seconds)
                    for name, each in pair.items()
                }
                rates = alternate(runs, arguments.rounds)
            row(workload.name, library, f"{max(rates['with']):,.0f}", ratio(rates["with"], rates["without"])[1])


if __name__ == "__main__":
    main()
