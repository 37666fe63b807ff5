"""The shape of the code that docs/development.md describes. import-linter checks the layers."""

import dataclasses
import graphlib
import re
from pathlib import Path

import grimp

import speedtune
from speedtune.planning.job import Job

PACKAGE = Path(speedtune.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}


def files_with(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("speedtune", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_the_job_stays_small():
    members = {
        *(name for name in vars(Job) if not name.startswith("__")),
        *(each.name for each in dataclasses.fields(Job)),
    }
    assert len(members) <= 20 and 0 < len(files_with(r"planning\.job import .*Job")) <= 30


def test_only_sources_and_the_planner_ask_what_kind_a_source_is():
    asking = files_with(r"source\)?\.(is_opaque|is_stream|reads_batches|images|files|records|has_boxes|format)\b")
    assert {name.partition("/")[0] for name in asking} == {"sources", "planning"}


def test_torchs_private_modules_are_named_in_one_place():
    assert files_with(r"\btorch(\.\w+)*\._(?!_)|\._shutdown_workers|\._cdata") == {"system/torch_internals.py"}
