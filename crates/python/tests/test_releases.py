"""The public names and signatures of each release in `tests/tests/releases` still exist.

Run as a script, it prints the package's present names, for a new release's `python.txt`.
"""

import inspect
import typing
from collections.abc import Iterator
from inspect import Parameter
from pathlib import Path

import pytest

import allfold
import allfold.torch

RELEASES = sorted(
    path for path in (Path(__file__).parents[3] / "tests/tests/releases").iterdir() if path.is_dir()
)
PROTOCOL_METHODS = {"__enter__", "__exit__", "__dlpack__", "__dlpack_device__"}


def describe(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Facts about `value` and its members: a name, and a signature or some words."""
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        bases = (base for base in value.__mro__[1:] if base not in (typing.Generic, object))
        yield name, "is a class"
        yield from ((name, f"extends {base.__name__}") for base in bases)
        if "__class_getitem__" in vars(value):
            yield name, "is generic"
        if getattr(value, "__text_signature__", None):
            yield name, signature(value)
        for member in dir(value):
            is_public = not member.startswith("_") or member in PROTOCOL_METHODS
            if is_public and not hasattr(Exception, member):
                yield from describe(f"{name}.{member}", getattr(value, member))
    elif typing.get_origin(value) is typing.Literal:
        yield from ((name, f"takes {choice}") for choice in typing.get_args(value))
    else:
        yield name, signature(value) if inspect.isroutine(value) else "is a value"


def signature(function) -> str:
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=Parameter.empty) for parameter in parameters]))


def accepts_calls_of(new: str, old: str) -> bool:
    """Whether every call that fits the signature `old` means the same with `new`."""
    news, olds = (
        list(inspect.signature(eval(f"lambda {text[1:-1]}: 0")).parameters.values()) for text in (new, old)
    )
    added = list(news)
    for position, was in enumerate(olds):
        by_name = next((now for now in news if now.name == was.name), None)
        now = by_name if was.kind == Parameter.KEYWORD_ONLY else dict(enumerate(news)).get(position)
        if now is None or now.kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            return False
        if was.kind != Parameter.POSITIONAL_ONLY and now is not by_name:
            return False
        # The extension shows a default that is no literal as an ellipsis.
        is_hidden = ... in (was.default, now.default) and now.default is not Parameter.empty
        if was.default not in (Parameter.empty, now.default) and not is_hidden:
            return False
        added.remove(now)
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return all(now.default is not Parameter.empty or now.kind in variadic for now in added)


def present() -> list[tuple[str, str]]:
    return [*describe("allfold", allfold), *describe("allfold.torch", allfold.torch)]


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_its_names_and_signatures_are_kept(release: Path) -> None:
    facts = present()
    signatures = {name: fact for name, fact in facts if fact.startswith("(")}

    def holds(name: str, fact: str) -> bool:
        if fact.startswith("("):
            return name in signatures and accepts_calls_of(signatures[name], fact)
        return (name, fact) in facts

    lines = (release / "python.txt").read_text().splitlines()
    assert lines
    assert [line for line in lines if not holds(*line.split(" ", 1))] == []


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("(a, /, b, c=1, *, d=None)", True),
        ("(x, /, b=0, c=1, d=None, *, e=2)", True),
        ("(a, /, x, c=1, *, d=None)", False),
        ("(a, /, c=1, b=0, *, d=None)", False),
        ("(a, /, b, *, c=1, d=None)", False),
        ("(a, b, /, c=1, *, d=None)", False),
        ("(a, /, b, c=2, *, d=None)", False),
        ("(a, /, b, c, *, d=None)", False),
        ("(a, /, b, c=1)", False),
        ("(a, /, b, c=1, *, d=None, e)", False),
    ],
)
def test_the_check_tells_an_addition_from_a_break(new: str, is_compatible: bool) -> None:
    assert accepts_calls_of(new, "(a, /, b, c=1, *, d=None)") == is_compatible


if __name__ == "__main__":
    for name, fact in present():
        print(name, fact)
