from graphlib import TopologicalSorter

import pytest


def test_no_module_imports_itself_through_others():
    grimp = pytest.importorskip("grimp", reason="it comes with import-linter")
    graph = grimp.build_graph("fsdp_trainer", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    # A cycle raises CycleError, which names its modules.
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
