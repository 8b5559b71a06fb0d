"""Prints a checked file as a Python package with its C++ and CUDA sources."""

from __future__ import annotations

import hashlib

from ..ir.graph import Spec
from ..ir.sinks import UserSink
from ..passes import lowered
from ..version import __version__
from .autocast import groups_by_op
from .autograd import AutogradFunction
from .fake import FakeFunction
from .host import HostProgram
from .layout import MARK, lay_out
from .steps import step_table

__all__ = ["MARK", "render", "render_reference"]

_PACKAGE_FILES = {
    "__init__.py": "python/init.py.j2",
    "_fake.py": "python/fake.py.j2",
    "_autograd.py": "python/autograd.py.j2",
    "_support.py": "python/support.py.j2",
    "_gradients.py": "python/gradients.py.j2",
    "_loading.py": "python/loading.py.j2",
    "_errors.py": "python/errors.py.j2",
    "_take_over.py": "python/take_over.py.j2",
    "_stand_in.py": "python/stand_in.py.j2",
    "_containers.py": "python/containers.py.j2",
    "_batching.py": "python/batching.py.j2",
    "_autocast.py": "python/autocast.py.j2",
    "_sources.py": "python/sources.py.j2",
    "_script.py": "python/script.py.j2",
    "py.typed": "python/py.typed.j2",
    "csrc/register.cpp": "binding/register.cpp.j2",
}
_OP_FILES = {
    "csrc/ops/{}.h": "op/op.h.j2",
    "csrc/cpu/{}.cpp": "cpu/op.cpp.j2",
    "csrc/cuda/{}.cu": "cuda/op.cu.j2",
}
# Of a step whose kernels are generated.
_ROW_FILES = {
    "cpu": {"csrc/ops/{}.h": "cpu/simd/kernel.h.j2", "csrc/cpu/{}.cpp": "cpu/simd/step.cpp.j2"},
    # A header, as nvcc takes long to start on a file.
    "cuda": {"csrc/cuda/{}.cuh": "cuda/rows/step.cuh.j2"},
}
_STEP_FILES = {
    "rows": _ROW_FILES,
    "tiles": _ROW_FILES | {"cuda": {"csrc/cuda/{}.cuh": "cuda/products/step.cuh.j2"}},
    "recurrence": _ROW_FILES | {"cuda": {"csrc/cuda/{}.cuh": "cuda/rows/recurrence.cuh.j2"}},
}


def render(spec: Spec) -> dict[str, str]:
    """The package's files, by their paths inside it."""
    ops = [lowered(op) for op in spec.ops.values()]
    table = step_table(ops)
    fakes = [FakeFunction(op) for op in ops]
    functions = [AutogradFunction(spec, op) for op in spec.ops.values()]
    autocast = groups_by_op(spec)
    sources = spec.sources if any(op.is_on_demand for op in spec.ops.values()) else {}
    texts = dict.fromkeys(replacement.source for replacement in spec.replacements)
    modules = {text: f"_replacements{number}" for number, text in enumerate(texts, 1)}
    files = {
        path: lay_out(
            template,
            spec,
            fakes=fakes,
            functions=functions,
            autocast=autocast,
            sources=sources,
            modules=modules,
        )
        for path, template in _PACKAGE_FILES.items()
    }
    for text, module in modules.items():
        files[f"{module}.py"] = f"# {MARK}: a copy of a file that `replacements` names.\n{text}"
    for op in ops:
        host = HostProgram(op, table)
        for path, template in _OP_FILES.items():
            files[path.format(op.name)] = lay_out(template, spec, op.family, host=host)
        for code in (code for code in host.defined if code.step.sink.generated):
            devices = [code.step.device] if code.step.device else _ROW_FILES
            layouts = _STEP_FILES[code.step.sink.schedule]
            for path, template in (item for own in devices for item in layouts[own].items()):
                files[path.format(code.file)] = lay_out(template, spec, op.family, code=code)
        for user in (step.sink.pattern for step in op.steps if isinstance(step.sink, UserSink)):
            for device, text in user.sources.items():
                path = f"csrc/patterns/{user.name}.{'cuh' if device == 'cuda' else 'h'}"
                files[path] = f"// {MARK}: a copy of a file of the pattern {user.name}.\n{text}"
    digest = hashlib.sha256(repr([__version__, *files.items()]).encode()).hexdigest()[:20]
    files["_compile_cache.py"] = lay_out("python/compile_cache.py.j2", spec, digest=digest)
    return files


def render_reference(spec: Spec) -> str:
    """The Markdown page that describes the public ops."""
    return lay_out("docs/ops.md.j2", spec)
