"""Checks jaxtyping's shapes in every function of the package that declares any.

A call is checked after it returns. Bad input therefore still meets the package's own error, and
what is tested is that every call which succeeds has the shapes that it declares. A call like one
that has passed is not checked again, since on a tiny model a check costs more than the call.
"""

import inspect
import sys
from collections.abc import Iterable
from functools import cached_property, wraps
from importlib.machinery import PathFinder
from typing import get_args

from beartype.door import is_bearable
from jaxtyping import AbstractArray, jaxtyped


def has_shape(hint):
    is_array = isinstance(hint, type) and issubclass(hint, AbstractArray)
    return is_array or any(map(has_shape, get_args(hint)))


def each(value, parameter):
    """The values that an annotation speaks of: several for `*args` and `**kwargs`."""
    kind = parameter and parameter.kind
    if kind == inspect.Parameter.VAR_KEYWORD:
        return value.values()
    return value if kind == inspect.Parameter.VAR_POSITIONAL else [value]


def outline(value):
    """All that a check can see of a value. It is None for a container, which is always checked."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return type(value), value.shape, value.dtype
    return None if isinstance(value, Iterable) else type(value)


def checked(function):
    hints = {name: hint for name, hint in function.__annotations__.items() if has_shape(hint)}
    if not hints:
        return function
    signature, passed = inspect.signature(function), set()

    @wraps(function)
    def wrapper(*arguments, **options):
        result = function(*arguments, **options)
        values = signature.bind(*arguments, **options).arguments | {"return": result}
        named = [
            (name, value)
            for name in hints
            if name in values
            for value in each(values[name], signature.parameters.get(name))
        ]
        call = tuple((name, outline(value)) for name, value in named)
        if call in passed:
            return result
        with jaxtyped("context"):
            for name, value in named:
                if not is_bearable(value, hints[name]):
                    found = getattr(value, "shape", type(value)), getattr(value, "dtype", "")
                    where = f"{function.__module__}.{function.__qualname__}"
                    raise AssertionError(f"{where}: {name} is {found}, not {hints[name]}.")
        if all(seen for _, seen in call):
            passed.add(call)
        return result

    return wrapper


def check_members(owner, module):
    """Replace the functions of a module or class, and of its classes, with checked ones."""
    for name, member in list(vars(owner).items()):
        if isinstance(member, type) and member.__module__ == module:
            if member.__qualname__.endswith(name):
                check_members(member, module)
        elif inspect.isfunction(member) and member.__module__ == module:
            setattr(owner, name, checked(member))
        elif isinstance(member, cached_property):
            member.func = checked(member.func)
        elif isinstance(member, property) and inspect.isfunction(member.fget):
            setattr(owner, name, member.getter(checked(member.fget)))
        elif isinstance(member, classmethod | staticmethod) and inspect.isfunction(member.__func__):
            setattr(owner, name, type(member)(checked(member.__func__)))


def check_shapes(package):
    """Check the modules of a package as they are imported."""

    class Finder:
        @staticmethod
        def find_spec(name, path, target=None):
            if not f"{name}.".startswith(f"{package}."):
                return None
            if spec := PathFinder.find_spec(name, path):
                execute = spec.loader.exec_module

                def execute_and_check(module):
                    execute(module)
                    check_members(module, name)

                spec.loader.exec_module = execute_and_check
            return spec

    sys.meta_path.insert(0, Finder)
