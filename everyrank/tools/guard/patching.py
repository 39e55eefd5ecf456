"""Taking the place of other people's functions, for the rest of the process's life."""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: It is called with the original function, and then with the arguments of the call.
Wrapper = Callable[..., Any]


def replace_everywhere(replacements: Mapping[Any, Any]) -> None:
    """In the globals of every module, since ``from os import remove`` makes a name of its own."""
    by_id = {id(original): replacement for original, replacement in replacements.items()}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # it wakes no lazy module
            if not by_id.keys().isdisjoint(map(id, list(names.values()))):
                names.update({n: by_id[id(v)] for n, v in list(names.items()) if id(v) in by_id})


def wrap(module: str, name: str, wrapper: Wrapper) -> None:
    """Wrap a function, or a ``Class.method``, once its module is imported, if it has that name."""
    when_imported(module, lambda imported: wrap_now(imported, name, wrapper))


def wrap_now(owner: Any, name: str, wrapper: Wrapper) -> None:
    *parents, name = name.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    if not hasattr(owner, name):  # another version of the library
        return
    stored = inspect.getattr_static(owner, name, None)
    original = stored.__func__ if isinstance(stored, classmethod) else getattr(owner, name)

    @functools.wraps(original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if isinstance(original, type):
        replace_everywhere({original: _proxy_class(original, call)})
    elif isinstance(owner, ModuleType):
        replace_everywhere({original: call})
    else:
        is_plain = not isinstance(stored, classmethod | staticmethod)
        setattr(owner, name, call if is_plain else type(stored)(call))


def _proxy_class(original: type, build: Callable[..., Any]) -> type:
    """For a native class that cannot be changed. ``isinstance`` and annotations still take it."""

    class Proxy(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return build(*args, **kwargs)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    return Proxy(original.__name__, (), {"__doc__": original.__doc__})


def with_arguments(**forced: Any) -> Wrapper:
    """A wrapper that overrules these arguments, however the caller passes them."""

    def wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        known = call.signature.parameters
        call.arguments.update({name: value for name, value in forced.items() if name in known})
        return original(*call.args, **call.kwargs)

    return wrapper


def returning(value: Any) -> Wrapper:
    """A wrapper that skips the call."""
    return lambda *args, **kwargs: value


def when_imported(module: str, callback: Callable[[Any], None]) -> None:
    """Call it with the module: at once if that is loaded, or else as soon as it is."""
    if sys.modules.get(module):
        callback(sys.modules[module])
        return
    _finder.callbacks[module].append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """It lets the other finders find a module, and has the callbacks run after its import."""

    def __init__(self) -> None:
        self.callbacks: defaultdict[str, list[Callable[[Any], None]]] = defaultdict(list)
        self._asking: set[str] = set()  # other import hooks ask all the finders too

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._asking.remove(name)
        if spec and spec.loader:
            loader: Any = _Loader(spec.loader, self.callbacks[name])
            spec.loader = loader
        return spec


class _Loader:
    def __init__(self, loader: Any, callbacks: Sequence[Callable[[Any], None]]) -> None:
        self._loader, self._callbacks = loader, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for callback in self._callbacks:
            callback(sys.modules[module.__name__])  # some packages put another in their place


_finder = _Finder()
