"""The design that the folders show: who may import whom, and who may know what."""

import ast
import collections
from pathlib import Path

import pytest

import jaxscore as js

PACKAGE = Path(__file__).parent.parent / "jaxscore"
LAYERS = """
    _core _compiler _domains _quadrature _rules _data _scoring _solvers _checks _sampling _inference
    _fit
    theory sequential plot __init__ models
""".split()  # noqa: SIM905
TREES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text("utf-8"))
    for path in sorted(PACKAGE.rglob("*.py"))
}


def nodes(layer, kind):
    for path, tree in TREES.items():
        if path[0] == layer:
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def imports(layer):
    """Each name that a layer takes from the package, with the layer that it comes from."""
    for path, node in nodes(layer, ast.ImportFrom):
        for alias in node.names if node.level else ():
            source = *path[: -node.level], *(node.module or alias.name).split(".")
            yield (
                "__init__" if source[0] in js.__all__ and not node.module else source[0],
                alias.name,
            )


def test_every_folder_has_its_place_and_can_be_held_in_mind():
    assert {path[0] for path in TREES} == set(LAYERS)
    sizes = collections.Counter(path[:-1] for path in TREES if path[-1] != "__init__")
    assert max(sizes.values()) <= 14


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_before_it(layer):
    assert {source for source, _ in imports(layer)} <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_solvers_know_only_vectors_and_functions():
    allowed = {"_core", "_compiler", "_solvers"}
    assert {source for source, _ in imports("_solvers")} <= allowed


def test_nothing_outside_the_rules_knows_a_rule_s_class():
    classes = {node.name for _, node in nodes("_rules", ast.ClassDef) if node.bases}
    rules = classes - {"BadPoint", "Declared"}
    assert {"Hyvarinen", "DiscreteRule", "Product"} <= rules
    for layer in set(LAYERS) - {"_rules", "__init__"}:
        assert not rules & {name for source, name in imports(layer) if source == "_rules"}


def test_nothing_outside_the_domains_knows_a_domain_s_class():
    domains = {"Circle", "Finite", "Interval", "Naturals", "Outcomes", "Positive", "Preimage"}
    domains |= {"Region", "Simplex", "Sphere", "Surface"}
    assert domains <= {node.name for _, node in nodes("_domains", ast.ClassDef)}
    for layer in set(LAYERS) - {"_domains"}:
        for path, call in nodes(layer, ast.Call):
            if getattr(call.func, "id", None) in ("isinstance", "issubclass"):
                tested = {n.id for n in ast.walk(call.args[1]) if isinstance(n, ast.Name)}
                assert not tested & domains, path


def test_only_the_compiler_reads_a_jaxpr():
    """Elsewhere a `Program` is a handle, to be passed to the compiler's analyses."""
    for layer in set(LAYERS) - {"_compiler"}:
        modules = {node.module or "" for _, node in nodes(layer, ast.ImportFrom)}
        assert not [name for name in modules if name.startswith("jax.extend")]
        assert "Equation" not in {name for _, name in imports(layer)}
        inner = {"eqns", "all_eqns", "constants", "literals", "makers", "make_jaxpr", "jaxpr"}
        assert not [path for path, node in nodes(layer, ast.Attribute) if node.attr in inner]


def test_ready_made_models_use_only_public_names():
    taken = {name for source, name in imports("models") if source != "models"}
    assert "fit" in taken and taken <= {*js.__all__}


def test_no_check_warns_by_itself():
    calls = nodes("_checks", ast.Call)
    assert {path[-1] for path, call in calls if ast.unparse(call.func) == "warn"} == {"findings"}
