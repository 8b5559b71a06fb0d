"""Brings a checked file's ops into this process, as a module."""

from __future__ import annotations

import importlib.util
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from . import compile as build
from .backend import render
from .ir.graph import Spec
from .stale_graphs import refuse_earlier_graphs


@dataclass(frozen=True)
class _Loaded:
    source: Path
    package: Path
    schemas: dict[str, str]
    module: ModuleType


_loaded: dict[str, _Loaded] = {}
_lock = threading.Lock()


def cached_package(spec: Spec, *, any_processor: bool = True) -> Path:
    """The generated package, in the cache under the digest of its files."""
    texts = render(spec) if any_processor else build.recipes.for_this_processor(render(spec))
    files = {name: text.encode() for name, text in texts.items()}
    key = build.cache.digest(*(part for name in files for part in (name.encode(), files[name])))
    package = build.cache.root() / "packages" / key / spec.package
    with build.cache.writing():
        for name, data in files.items():
            if not (package / name).is_file() or (package / name).read_bytes() != data:
                build.cache.write_whole(package / name, data)
    return package


def load_spec(spec: Spec) -> ModuleType:
    package, schemas = cached_package(spec), {name: op.schema for name, op in spec.ops.items()}
    with _lock:
        old = _loaded.get(spec.namespace)
        if old and old.package == package:
            return old.module
        if old:
            _check_replaceable(spec, old, schemas)
            # If this fails, nothing has changed.
            if len(build.libraries(package)) < len(old.module.library_paths()):
                raise build.BuildError(
                    f"{spec.path}: cannot load the edited file, as its CUDA kernels were not built "
                    "and the old ones would stay in use"
                )
            old.module._support._library._destroy()
            build.replacing.add(package)
        elif imported := sys.modules.get(spec.package):
            if _same_files(Path(imported.__file__ or "").parent, package):
                return imported
            raise build.BuildError(
                f"{spec.path}: the package {spec.package} is already imported from other "
                f"sources ({imported.__file__}); give this file another namespace"
            )
        module = import_package(package)
        # A spawned worker inherits sys.path, and imports a function's package to unpickle it.
        if old and str(old.package.parent) in sys.path:
            sys.path.remove(str(old.package.parent))
        sys.path.insert(0, str(package.parent))
        if old:
            module._compile_cache.forget_compiled_code()
            refuse_earlier_graphs(module, old.schemas)
        _loaded[spec.namespace] = _Loaded(spec.path.resolve(), package, schemas, module)
        return module


def _same_files(installed: Path, package: Path) -> bool:
    ours = (path for path in package.rglob("*.*") if path.suffix != ".pyc")
    pairs = ((path, installed / path.relative_to(package)) for path in ours)
    return all(b.is_file() and a.read_bytes() == b.read_bytes() for a, b in pairs)


def _check_replaceable(spec: Spec, old: _Loaded, schemas: dict[str, str]) -> None:
    if old.source != spec.path.resolve():
        raise build.BuildError(
            f"{spec.path}: {old.source} has the namespace '{spec.namespace}' in this process; "
            "give this file another"
        )
    for name, schema in old.schemas.items():
        if schemas.get(name) != schema:
            change = f"is now {schemas[name]}" if name in schemas else "is gone"
            raise build.BuildError(
                f"{spec.path}: cannot load the edited file, as {schema} {change}, and torch cannot "
                "redefine an op. Restart Python, or give the file another namespace"
            )


def import_package(package: Path) -> ModuleType:
    def forget() -> None:
        for name in [name for name in sys.modules if name.partition(".")[0] == package.name]:
            del sys.modules[name]

    forget()
    found = importlib.util.spec_from_file_location(package.name, package / "__init__.py")
    assert found and found.loader
    module = sys.modules[package.name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except BaseException:
        forget()
        raise
    return module
