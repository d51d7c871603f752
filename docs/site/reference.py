"""The API reference: the docstrings as MyST pages, in the groups of `docs/api.md`.

Sphinx's autodoc reads reStructuredText, in which a formula such as |∇ℓ|² is an error.
"""

import ast
import enum
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

INDEX = Path(__file__).parent.parent / "api.md"
MODULES = {
    name: importlib.import_module(name)
    for name in (
        "jaxscore",
        "jaxscore.models",
        "jaxscore.sequential",
        "jaxscore.theory",
        "jaxscore.plot",
    )
}
PUBLIC = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in MODULES.items()
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
IMPORTS = "The examples assume `jax`, `jnp`, `np`, and every public name of {}."
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?: +.*\n?)+)", re.MULTILINE)
RETURNED = "Result", "Test", "Prediction", "State", "ReferenceMixture"


def tables() -> dict[str, list[list[str]]]:
    """The cells of the table under each heading of the index."""
    parts = re.findall(r"^## `?(.*?)`?\n(.*?)(?=^## |\Z)", INDEX.read_text("utf-8"), re.M | re.S)
    return {
        heading: [row.split(" | ") for row in re.findall(r"^\| (.*) \|$", text, re.M)[2:]]
        for heading, text in parts
    }


def names_in(text: str) -> list[str]:
    return re.findall(r"`(\w+)`", text)


@functools.cache
def explained_types() -> set[str]:
    return {name for row in tables()["Types in signatures"] for name in names_in(row[0])}


def docstring(thing: object) -> str:
    """What was written for `thing`: not a base class's text, or one that Python made up."""
    if not inspect.isclass(thing):
        return inspect.getdoc(thing) or ""
    return ast.get_docstring(definition(thing)) or ""


@functools.cache
def definition(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def spelled(annotation: ast.expr) -> str:
    is_quoted = isinstance(annotation, ast.Constant) and isinstance(annotation.value, str)
    text = annotation.value if is_quoted else ast.unparse(annotation)
    # A shape such as " rows" has its space only for the linter.
    return text.replace(", ' ", ", '").removeprefix("archive.")


def field_types(kind: type) -> dict[str, str]:
    bases = [base for base in reversed(kind.__mro__) if base.__module__.startswith("jaxscore")]
    lines = [line for base in bases for line in definition(base).body]
    return {a.target.id: spelled(a.annotation) for a in lines if isinstance(a, ast.AnnAssign)}


class Verbatim(str):
    __repr__ = str.__str__


def signature(thing: Any) -> str:
    """With the types as the source spells them. Evaluated, an alias fills several lines."""
    is_class = inspect.isclass(thing)
    function = thing.__new__ if is_class and issubclass(thing, tuple) else thing
    function = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
    if not inspect.isroutine(function) or not hasattr(function, "__code__"):
        return ""
    returned = inspect.Signature.empty
    if Path(function.__code__.co_filename).is_relative_to(MODULES["jaxscore"].__path__[0]):
        node = definition(function)
        arguments = (a for a in ast.walk(node.args) if isinstance(a, ast.arg) and a.annotation)
        types = {argument.arg: spelled(argument.annotation) for argument in arguments}
        if node.returns and not is_class:
            returned = Verbatim(spelled(node.returns))
    else:
        types = field_types(thing)
    parameters = [
        p.replace(
            annotation=Verbatim(types[p.name]) if p.name in types else p.empty,
            default=Verbatim(p.default.__name__) if inspect.isfunction(p.default) else p.default,
        )
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls", "_cls")
    ]
    return str(inspect.Signature(parameters, return_annotation=returned))


def prose(text: str) -> str:
    """Backticks are a docstring's only markup. The other signs belong to its formulas."""
    escape = functools.partial(re.compile(r"(`[^`]*`)|[\\*_\[\]<$]").sub, _escaped)
    return "\n\n".join(escape(" ".join(part.split())) for part in text.split("\n\n"))


def _escaped(match: re.Match[str]) -> str:
    return match[1] or "\\" + match[0]


def entries(section: str) -> dict[str, str]:
    return dict(re.findall(r"^(\S.*?): (.*(?:\n .*)*)", textwrap.dedent(section), re.MULTILINE))


def attributes(kind: type) -> dict[str, str]:
    return entries(dict(SECTION.findall(docstring(kind))).get("Attributes", ""))


def body(doc: str) -> Iterator[str]:
    text, prompt, example = doc.partition(">>> ")
    before, *rest = SECTION.split(text)
    yield prose(before)
    for title, section, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if title == "Args":
            yield "```{rubric} Arguments\n```"
            for names, meaning in entries(section).items():
                yield re.sub(r"\w+", r"`\g<0>`", names) + f"\n: {prose(meaning)}"
        elif title != "Attributes":
            yield f"```{{rubric}} {title}\n```\n\n{prose(section)}"
        yield prose(after)
    if example:
        yield f"```pycon\n{prompt}{example}\n```"


def directive(kind: str, head: str, *parts: str, options: str = "") -> str:
    content = "\n\n".join(part for part in parts if part.strip())
    fence = "`" * (1 + max(map(len, ["``", *re.findall("`+", content)])))
    return f"{fence}{{py:{kind}}} {head}\n{options}\n\n{content}\n{fence}"


def members(kind: type) -> dict[str, str]:
    """Each public member, with its description or else an empty one."""
    names = {*getattr(kind, "__dataclass_fields__", ())}.union(*map(vars, own_bases(kind)))
    described = {k: v for base in reversed(own_bases(kind)) for k, v in attributes(base).items()}
    order = [*described, *field_types(kind), *(k for b in kind.__mro__[::-1] for k in vars(b))]
    return {
        name: described.get(name) or (method_doc(kind, name) if is_code(kind, name) else "")
        for name in dict.fromkeys(order)
        if name[0] != "_" and name in {*names, *described}
    }


def own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.startswith("jaxscore")]


def is_code(kind: type, name: str) -> bool:
    value = getattr(kind, name, None)
    is_field = name in getattr(kind, "__dataclass_fields__", ())
    return not is_field and (isinstance(value, property) or callable(value))


def method_doc(kind: type, name: str) -> str:
    found = (getattr(base, name, None) for base in own_bases(kind) if is_code(base, name))
    return next((inspect.cleandoc(method.__doc__) for method in found if method.__doc__), "")


class Reference:
    """The pages, and in `faults` whatever is undocumented."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self.groups = {module: tables().get(module, []) for module in MODULES}
        listed = [
            f"{module}.{name}"
            for module, rows in self.groups.items()
            for row in rows
            for name in names_in(row[1])
        ]
        self.faults += [f"{n} is not in docs/api.md" for n in PUBLIC if n not in listed]
        self.faults += [f"{n} is in docs/api.md, but not public" for n in listed if n not in PUBLIC]
        # What several names share is described once: under a base class, or else under the first.
        self.homes: dict[object, str] = {}
        known = [name for name in listed if name in PUBLIC]
        for name in sorted(known, key=lambda name: not self.is_base(PUBLIC[name])):
            self.homes.setdefault(thing := PUBLIC[name], name)
            for member in members(thing).items() if inspect.isclass(thing) else ():
                self.homes.setdefault(member, name)

    @staticmethod
    def is_base(thing: object) -> bool:
        return any(thing in getattr(other, "__mro__", ())[1:] for other in PUBLIC.values())

    def page(self, module: str) -> str:
        parts = [f"# API: {module}", f"```{{py:module}} {module}\n```"]
        parts += body(docstring(MODULES[module]))
        parts += [
            IMPORTS.format(" and ".join(f"`{m}`" for m in dict.fromkeys(["jaxscore", module])))
        ]
        parts += ["\n".join(f"- **{row[0]}:** {row[1]}" for row in self.groups[module])]
        for title, names, guide in self.groups[module]:
            parts += f"## {title}", "See " + guide.replace("](", "](../docs/") + "."
            parts += [self.entry(module, n) for n in names_in(names) if f"{module}.{n}" in PUBLIC]
        return "\n\n".join(parts) + "\n"

    def entry(self, module: str, name: str) -> str:
        thing = PUBLIC[full := f"{module}.{name}"]
        kind = "class" if inspect.isclass(thing) else "function"
        if self.homes[thing] != full:
            return f"`{name}` is the same as {{py:obj}}`{self.homes[thing]}`."
        if not (doc := docstring(thing)):
            self.faults.append(f"{full} has no docstring")
        if kind == "function":
            return directive(kind, name + signature(thing), *body(doc))
        # Results are returned, not made.
        is_made = not (name.endswith(RETURNED) or issubclass(thing, enum.Enum))
        head = name + (signature(thing) if is_made else "")
        return directive(kind, head, *body(doc), *self.inside(full, thing, head))

    def inside(self, full: str, kind: type, head: str) -> Iterator[str]:
        given, shared, own = [], {}, []
        for name, doc in members(kind).items():
            if not doc and re.search(rf"[( ]{name}[:=,)]", head):
                given.append(f"`{name}`")
            elif not doc:
                self.faults.append(f"{full}.{name} is not described in a docstring")
            elif (home := self.homes[name, doc]) != full:
                shared.setdefault(home, []).append(f"{{py:obj}}`~{home}.{name}`")
            else:
                own.append(self.member(kind, name, doc))
        if given:
            yield f"**Fields:** {', '.join(given)}."
        for home, links in shared.items():
            yield f"**As for** {{py:obj}}`~{home}`**:** {', '.join(links)}."
        yield from own
        if "__call__" in vars(kind) and self.is_base(kind):
            yield self.member(kind, "__call__", docstring(kind.__call__))

    @staticmethod
    def member(kind: type, name: str, doc: str) -> str:
        value = getattr(kind, name, None)
        if not is_code(kind, name):
            annotation = field_types(kind).get(name)
            return directive("attribute", name, prose(doc), options=_typed(annotation))
        if isinstance(value, property):
            annotation = signature(value.fget).partition(" -> ")[2]
            return directive("attribute", name, *body(doc), options=_typed(annotation))
        is_on_class = isinstance(inspect.getattr_static(kind, name), classmethod | staticmethod)
        options = ":classmethod:" * is_on_class
        return directive("method", name + signature(value), *body(doc), options=options)


def _typed(annotation: str | None) -> str:
    return f":type: {annotation}" if annotation else ""
