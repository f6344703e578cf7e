"""Reads a pickle as data. No name in it is ever imported or called.

Arrays, scalars, sets and ordered dicts are rebuilt here from their bytes, and everything else stays an
`Inert` record. A restricted `pickle.Unpickler` would not do: it hands the file's arguments to NumPy's
constructors, allocates what a length claims, and copies a buffer that may be larger than memory.
"""

import io
import math
import mmap
import pickletools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.datasets.guards import Unreadable

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|UNICODE|STRING)\d?")
_LITERALS = {opcode.name for opcode in pickletools.opcodes if _LITERAL.fullmatch(opcode.name)}
# The opcodes that push bytes, and the size of the length that comes first.
_LENGTH_BYTES = {"SHORT_BINBYTES": 1, "BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONTAINERS = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": list}
_TUPLE_SIZES = {"TUPLE": None, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_STOP = b"."
_SMALL_BYTES = 1 << 16
_NUMPY_NAME = re.compile(r"numpy(?:\._?core\.(?:multiarray|numeric))?\.(\w+)")


@dataclass(eq=False, repr=False)
class Inert:
    """A class, a function or an object that the pickle names, with the data that it was to be given."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None


def load_pickle(data: bytes | mmap.mmap, *, skips_object_arrays: bool = False) -> Any:
    """Returns the pickle's data. Arrays are read-only views of `data`, and sets come back as lists.

    An array of objects is refused, or with `skips_object_arrays` stays an `Inert` record.
    """
    return _Machine(data, skips_object_arrays).run()


class _Template(NamedTuple):
    """A pickled array, as the bytes before and after its values."""

    head: bytes
    tail: bytes
    array: np.ndarray

    def fits(self, data: bytes) -> bool:
        same_length = len(data) == len(self.head) + self.array.nbytes + len(self.tail)
        return same_length and data.startswith(self.head) and data.endswith(self.tail)


class ArrayPickles:
    """Loads many small pickles. One that differs from the last only in its array's bytes is not run again."""

    def __init__(self) -> None:
        self._last: _Template | None = None

    def load(self, data: bytes) -> Any:
        last = self._last
        if last and last.fits(data):
            return np.ndarray(last.array.shape, last.array.dtype, data, len(last.head), last.array.strides)
        value = load_pickle(data)
        if isinstance(value, np.ndarray) and value.size > 0 and len(data) < _SMALL_BYTES:
            start = value.ctypes.data - np.frombuffer(data, np.uint8).ctypes.data
            if 0 < start < len(data):  # a view, which an array that was stored as text is not
                self._last = _Template(data[:start], data[start + value.nbytes :], value)
        return value


class _Machine:
    """Pickle's stack machine, with only the opcodes that plain data needs."""

    def __init__(self, data: bytes | mmap.mmap, skips_object_arrays: bool) -> None:
        self._skips_object_arrays = skips_object_arrays
        self._view = memoryview(data)
        self._stream: Any = io.BytesIO(data) if isinstance(data, bytes) else data
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._arrays: dict[Inert, np.ndarray] = {}  # the memo still holds the records that these replaced

    def run(self) -> Any:
        while (code := self._stream.read(1)) != _STOP:
            if code not in _OPCODES:
                raise Unreadable("the pickle is damaged." if code else "the pickle is cut short.")
            opcode = _OPCODES[code]
            if opcode.name in _LENGTH_BYTES:
                self._stack.append(self._blob(_LENGTH_BYTES[opcode.name]))
            else:
                self._apply(opcode.name, opcode.arg.reader(self._stream) if opcode.arg else None)
        return self._stack.pop()

    def _blob(self, length_bytes: int) -> memoryview:
        """Returns the run of bytes that comes next, without copying it."""
        length = int.from_bytes(self._stream.read(length_bytes), "little")
        start = self._stream.tell()
        if start + length > len(self._view):
            raise Unreadable(f"the pickle is cut short: it claims {length:,} more bytes.")
        self._stream.seek(start + length)
        return self._view[start : start + length]

    def _take(self, count: int | None = None) -> list[Any]:
        """Removes and returns the top of the stack: `count` items, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        if start < 0:
            raise Unreadable("the pickle is damaged.")
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _apply(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name in _CONTAINERS:
                stack.append(_CONTAINERS[name]())
            case "BINGET" | "LONG_BINGET" | "GET":
                value = self._memo[argument]
                stack.append(self._arrays.get(value, value) if isinstance(value, Inert) else value)
            case "MARK":
                self._marks.append(len(stack))
            case _ if name in _TUPLE_SIZES:
                stack.append(tuple(self._take(_TUPLE_SIZES[name])))
            case "LIST" | "FROZENSET":
                stack.append(self._take())
            case "DICT":
                stack.append(_dict_of(self._take()))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(1 if name == "APPEND" else None)
                if isinstance(stack[-1], list):
                    stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if name == "SETITEM" else None)
                if isinstance(stack[-1], dict):
                    stack[-1].update(_dict_of(items))
            case "GLOBAL" | "STACK_GLOBAL":
                module_and_name = argument.split(" ") if argument else self._take(2)
                stack.append(Inert(".".join(module_and_name)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments = self._take(3 if name == "NEWOBJ_EX" else 2)[:2]
                stack.append(_rebuild(function.name, tuple(arguments)))
            case "BUILD":
                self._build(stack.pop())
            case "POP" | "POP_MARK":
                self._take(1 if name == "POP" else None)
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case _:
                raise Unreadable(f"the pickle uses {name}, which plain data never needs.")

    def _build(self, state: Any) -> None:
        """Gives the object on top of the stack its state. For an array, that holds its values."""
        target = self._stack[-1]
        if isinstance(target, Inert):
            target.state = state
            if _numpy_name(target.name) == "_reconstruct":
                shape, dtype, fortran, data = state[-4:]
                if self._skips_object_arrays and isinstance(data, list):
                    return
                self._arrays[target] = _array(data, dtype, shape, "F" if fortran else "C")
                self._stack[-1] = self._arrays[target]


def _dict_of(items: list[Any]) -> dict[Any, Any]:
    """Returns a dict of alternating keys and values, without the keys that are tuples.

    Hashing a tuple that contains itself many times over would not end.
    """
    pairs = zip(items[::2], items[1::2], strict=True)
    return {key: value for key, value in pairs if not isinstance(key, tuple)}


def _numpy_name(name: str) -> str | None:
    """Returns the name of one of NumPy's classes or functions without its module, or None for any other."""
    match = _NUMPY_NAME.fullmatch(name)
    return match[1] if match else None


def _rebuild(name: str, arguments: tuple[Any, ...]) -> Any:
    """Returns what a call stands for if it is one of these few, and otherwise an inert record of it."""
    match _numpy_name(name) or name, arguments:
        case "scalar", (dtype, data):
            return _array(data, dtype, (), "C")[()]
        case "_frombuffer", (data, dtype, shape, "C" | "F" as order):
            return _array(data, dtype, shape, order)
        case "_frombuffer", (data, dtype, shape, "K", axes):
            return _array(data, dtype, shape, "C").transpose(axes)
        case "_codecs.encode", (str(text), "latin1"):  # bytes, before protocol 3
            return text.encode("latin-1")
        case "builtins.bytes" | "__builtin__.bytes", ():
            return b""
        case "builtins.set" | "__builtin__.set", (list(items),):
            return items
        case "collections.OrderedDict", ():
            return {}
    return Inert(name, arguments)


def plain_dtype(dtype: Any) -> np.dtype:
    """Returns the type that a pickled `numpy.dtype` stands for. Refuses one that does not hold numbers."""
    is_dtype = isinstance(dtype, Inert) and _numpy_name(dtype.name) == "dtype"
    code = dtype.arguments[0] if is_dtype else None
    if not isinstance(code, str) or not re.fullmatch(r"[biuf][1248]", code):
        raise Unreadable("the pickle holds an array of objects or text; only arrays of numbers are read.")
    big_endian = dtype.state and dtype.state[1] == ">"  # NumPy's state has its version, then the byte order
    return np.dtype(code).newbyteorder(">" if big_endian else "<")


def _array(data: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> np.ndarray:
    stored = plain_dtype(dtype)
    if isinstance(data, str):
        data = data.encode("latin-1")
    if not all(type(size) is int for size in shape) or len(shape) > 32:
        raise Unreadable("the pickle is damaged.")
    if math.prod(shape) * stored.itemsize != len(data):
        raise Unreadable(f"the pickle claims an array of shape {list(shape)} in {len(data):,} bytes.")
    return np.frombuffer(data, stored).reshape(shape, order=order)
