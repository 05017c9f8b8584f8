"""Reading a `.pt2` file without running anything from it.

`torch.export.load` unpickles parts of the archive, loads compiled libraries from it, evaluates its shape expressions
and guards, and pastes its names into Python source. So it is given a copy that holds only a checked graph and raw
tensors.
"""

from __future__ import annotations

import ast
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from workbench.errors import ModelError, WorkbenchError

_GRAPH = "models/model.json"
_PAYLOADS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_MARKERS = ("archive_format", "archive_version", "byteorder", ".data/version")
_TARGET = re.compile(
    r"torch\.ops\.(?!aten\.from_file)(aten|prims|higher_order|torchvision)\.\w+(\.\w+)?|torch\.sym_\w+|math\.[a-z0-9]+"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_|[lr]shift)"
)
_NAME = re.compile(r"[\w.\- ]*")
_EXPRESSION_PARTS = (ast.Expression, ast.Call, ast.keyword, ast.Load, ast.UnaryOp, ast.USub, ast.Name, ast.Constant)
_FREE_TEXT = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node", "custom", "as_string")


def read_program(path: Path) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            content = _checked_copy(archive, path)
        return torch.export.load(content)
    except WorkbenchError:
        raise
    except Exception as error:  # zip, JSON and torch errors alike
        raise ModelError(
            f"{path} is truncated, or not a program that this torch can read ({error}). "
            "Save it again with torch.export.save."
        ) from error


def _checked_copy(archive: zipfile.ZipFile, path: Path) -> io.BytesIO:
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    if not {_GRAPH, *_PAYLOADS} <= members.keys():
        raise _refusal(path, "compiled code, or weights in an older, pickled form")
    program = json.loads(archive.read(members[_GRAPH]))
    program["guards_code"] = []
    for key, text in _strings(program, ""):
        if not _is_inert(key, text):
            raise _refusal(path, f"the {key} {text[:60]!r}, which is not plain tensor arithmetic")
    kept = [name for name in _MARKERS if name in members]
    for payload in _PAYLOADS:
        kept.append(payload)
        for name, entry in json.loads(archive.read(members[payload]))["config"].items():
            if entry["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", entry["path_name"]):
                raise _refusal(path, f"the pickled object {name!r}")
            kept.append(f"{payload.rpartition('/')[0]}/{entry['path_name']}")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as copy:
        copy.writestr(f"archive/{_GRAPH}", json.dumps(program))
        copy.writestr("archive/data/sample_inputs/model.pt", b"")
        for name in dict.fromkeys(kept):
            copy.writestr(f"archive/{name}", archive.read(members[name]))
    content.seek(0)
    return content


def _strings(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Every string of a JSON value, keys included, with the key that it stands under."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield "symbol" if key == "range_constraints" else "key", name
            yield from _strings(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, key)
    elif isinstance(value, str):
        yield key, value


def _is_inert(key: str, text: str) -> bool:
    if key in ("target", "as_operator"):
        return bool(_TARGET.fullmatch(text))
    if key == "expr_str":
        return all(map(_is_arithmetic, ast.walk(ast.parse(text, mode="eval"))))
    if key in ("in_spec", "out_spec"):
        # These two make torch import the module that they name. Dict keys are pasted into source.
        return not re.search(r"default_factory|__enum__|['(){}]\W*[(']", text) and "\\\\" not in text
    if key == "symbol":
        return bool(re.fullmatch(r"[\w +\-*/]+", text))
    return key in _FREE_TEXT or key == "torch_version" or bool(_NAME.fullmatch(text))


def _is_arithmetic(part: ast.AST) -> bool:
    """Whether this is a piece of a sympy expression such as `Mul(Integer(2), Symbol('s0', integer=True))`."""
    if isinstance(part, ast.Name):
        return bool(re.fullmatch(r"[A-Z][A-Za-z0-9]*|[su]\d+|true|false|oo|int_oo|floor|ceiling", part.id))
    if isinstance(part, ast.Constant) and isinstance(part.value, str):
        return bool(re.fullmatch(r"[a-z]+\d+|[\d.e+\-]+", part.value))
    return isinstance(part, _EXPRESSION_PARTS)


def _refusal(path: Path, content: str) -> ModelError:
    return ModelError(
        f"{path} holds {content}. Loading that could run code from the file, so it is not opened. If you trust it, "
        "load it yourself: wb.load(torch.export.load(path), ...)."
    )
