"""Describes memory to the extension module: where it is, its element type, and whether a call is in place."""

import re
from typing import Any, NamedTuple, TypeAlias

from outboard import _native
from outboard._errors import ArgumentError

# An address, and a length in bytes.
Range: TypeAlias = tuple[int, int]
NO_BYTES: Range = (0, 0)

# By the buffer protocol's format, without field names and padding, and by the size of an element.
_TYPES = {
    **{(code, size): f"i{8 * size}" for code in "bhilqn" for size in (1, 2, 4, 8)},
    **{(code, size): f"u{8 * size}" for code in "BHILQN" for size in (1, 2, 4, 8)},
    **{(f"T{{{code}i}}", 16): "i64-index" for code in "lq"},
    ("?", 1): "bool",
    ("e", 2): "f16",
    ("f", 4): "f32",
    ("d", 8): "f64",
    ("Zf", 8): "complex-f32",
    ("Zd", 16): "complex-f64",
    ("T{ii}", 8): "i32-index",
    ("T{fi}", 8): "f32-index",
    ("T{di}", 16): "f64-index",
}
_NOT_PART_OF_A_TYPE = re.compile(r":[^:]*:|[@=<]|\d*x+(?=}$)")

# Booleans are reduced as bytes, by operators whose results are 0 or 1.
_BOOLEAN_OPERATORS = {
    **dict.fromkeys(["sum", "max", "lor", "bor"], "lor"),
    **dict.fromkeys(["prod", "min", "land", "band"], "land"),
    **dict.fromkeys(["lxor", "bxor"], "lxor"),
}

_ELEMENTWISE = frozenset(["allreduce", "reduce", "scan", "exscan", "alltoall"])
_OWN_BLOCK = frozenset(["allgather", "gather", "reduce-scatter", "scatter"])


class Operand(NamedTuple):
    """An object's memory, which cannot be freed or resized while `view` lives."""

    view: memoryview
    range: Range
    format: str


def operand(array: Any, name: str, *, is_written: bool) -> Operand:
    """Checks that `array`, the argument called `name`, can be used where it is."""
    try:
        view = memoryview(array)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"`{name}` is a {type(array).__name__} that does not share its memory ({error}); "
            "pass a NumPy array of numbers, or another object with the buffer protocol"
        ) from None
    code = view.format if len(view.format) == 1 else _NOT_PART_OF_A_TYPE.sub("", view.format)
    if "O" in code:
        raise ArgumentError(f"`{name}` holds Python objects, which mean nothing to another process; pickle them")
    if not view.c_contiguous:
        raise ArgumentError(
            f"`{name}` is not contiguous in C order; pass `numpy.ascontiguousarray` of it, "
            "or `.T` of an array in Fortran order"
        )
    if is_written and view.readonly:
        raise ArgumentError(f"`{name}` is read-only, and this call writes to it; pass a writable array")
    return Operand(view, (_native.address_of(view if view.ndim else view.cast("B")), view.nbytes), code)


def element_type(array: Operand) -> str | None:
    """The library's name for the type of the elements, or "bool", if it is one that can be reduced."""
    return _TYPES.get((array.format, array.view.itemsize))


def reduction(dtype: str, op: str) -> tuple[str, str]:
    """The type and the operator that the library uses to apply `op` to `dtype`."""
    if dtype != "bool":
        return dtype, op
    if op.lower() not in _BOOLEAN_OPERATORS:
        raise ArgumentError(f"operator {op} is not defined on bool; convert to a number first")
    return "u8", _BOOLEAN_OPERATORS[op.lower()]


def in_place(collective: str, source: Range, target: Range, rank: int, size: int) -> Range | None:
    """The one range that holds both input and output, if they are the same or one is this rank's block of the other."""
    if collective in _ELEMENTWISE:
        return source if source == target else None
    block, whole = (source, target) if source[1] < target[1] else (target, source)
    is_own_block = block[1] * size == whole[1] and block[0] == whole[0] + rank * block[1]
    return whole if is_own_block and collective in _OWN_BLOCK else None
