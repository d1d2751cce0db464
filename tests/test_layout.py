"""The shape of the package. import-linter holds the layers; this holds what it cannot."""

from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import torch_linreg as tl

PACKAGE = Path(tl.__file__).parent


def test_no_module_imports_itself_by_any_way_round():
    """grimp counts imports inside functions and under TYPE_CHECKING too."""
    graph = grimp.build_graph("torch_linreg", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("torch_linreg.loop") < order.index("torch_linreg.training.train")


def test_the_lesson_is_not_crowded():
    assert len([path for path in PACKAGE.glob("*.py") if not path.name.startswith("_")]) <= 10


def test_every_export_loads_under_its_own_name():
    assert {"fit", "train", "load"} <= set(tl.__all__) == set(dir(tl))
    assert [getattr(tl, name).__name__.rpartition(".")[2] for name in tl.__all__] == tl.__all__
