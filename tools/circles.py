"""Lists each import circle in a package, and exits 1 if there is one: `python tools/circles.py [PACKAGE]`.

Imports that are for types only count, and so do those inside functions. import-linter's `acyclic_siblings` is not
enough, because it passes a module that imports its own package's `__init__.py` and is imported by it.
"""

import sys
from collections.abc import Iterator

import grimp


def circles(graph: grimp.ImportGraph) -> Iterator[set[str]]:
    """Each largest set of modules that all lead to one another."""
    left = set(graph.modules)
    while left:
        module = min(left)
        circle = graph.find_upstream_modules(module) & graph.find_downstream_modules(module) | {module}
        left -= circle
        if len(circle) > 1:
            yield circle


def main(package: str = "turnlog") -> int:
    graph = grimp.build_graph(package, cache_dir=None)
    found = list(circles(graph))
    for circle in found:
        print(f"These {len(circle)} modules import each other in a circle:")
        for module in sorted(circle):
            print(f"  {module} imports {', '.join(sorted(graph.find_modules_directly_imported_by(module) & circle))}")
    print(f"Import circles in {package}: {len(found) or 'none'}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
