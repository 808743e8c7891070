import graphlib
import tomllib

import grimp
from manual import ROOT


def test_there_is_no_import_circle():
    """grimp counts type-only and late imports too."""
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["root_packages"]
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules
