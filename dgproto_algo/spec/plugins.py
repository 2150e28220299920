"""Import users' plugins: files, modules, and installed packages' entry points."""

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module, util
from pathlib import Path
from typing import Any

from dgproto_algo.errors import UserError

ENTRY_POINTS = "dgproto.plugins"


def locate(plugin: str, beside: Path = Path()) -> str:
    """Return a file's or a package's absolute path, or else the name of a module."""
    path = beside / Path(plugin).expanduser()
    for file in (path, Path(f"{path}.py"), path / "__init__.py"):
        if file.suffix == ".py" and file.is_file():
            return str(file.absolute())
    if path.suffix == ".py" or not all(map(str.isidentifier, plugin.split("."))):
        raise UserError(f"the plugin {path} does not exist")
    return plugin


def load_plugins(plugins: Iterable[str]) -> None:
    """Import each file or module, once, so that it registers what it has."""
    for plugin in map(locate, map(str, plugins)):
        with _importing(plugin):
            if plugin.endswith(".py"):
                _import_file(Path(plugin).resolve())
            else:
                _search(Path.cwd())
                import_module(plugin)


@functools.cache
def load_installed() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        with _importing(f"{entry.module}, which {entry.dist and entry.dist.name} installed,"):
            entry.load()


def _search(folder: Path) -> None:
    """Let a plugin import the files beside it, without any of them hiding a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(file: Path) -> None:
    place = file.parent if file.name == "__init__.py" else file
    name = place.stem.replace(".", "_")
    _search(place.parent)
    found = util.find_spec(name)
    if not (found and found.origin and Path(found.origin).resolve() == file):
        name += f"_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"  # another module has that name
    if name not in sys.modules:
        spec: Any = util.spec_from_file_location(name, file)
        sys.modules[name] = module = util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise


@contextlib.contextmanager
def _importing(plugin: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # whatever the plugin's own code raises
        import traceback

        frames = traceback.extract_tb(error.__traceback__)
        line = next((f"line {f.lineno}: " for f in frames if f.name == "<module>"), "")
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"the plugin {plugin} failed to load: {line}{kind}{error}") from error


def is_built_in(module: str) -> bool:
    return module.partition(".")[0] in ("dgproto_algo", "noise_protocols")


def code_digests(parts: Iterable[Any]) -> dict[str, str]:
    """Return a digest of the code of each module, other than ours, that these come from.

    Of a script or a notebook, only the functions of the parts themselves count.
    """
    sources: dict[str, dict[str, None]] = {}
    for part in parts:
        module = getattr(part, "func", part).__module__
        if not is_built_in(module):
            functions = list(filter(inspect.isfunction, [part, *vars(part).values()]))
            texts = sources.setdefault(module, {})
            for piece in functions if module == "__main__" else [sys.modules.get(module)]:
                with contextlib.suppress(OSError, TypeError):  # not all code has a source
                    texts[inspect.getsource(piece)] = None  # type: ignore[arg-type]
    return {
        module: hashlib.sha256(ascii(list(texts)).encode()).hexdigest()[:8]
        for module, texts in sources.items()
    }
