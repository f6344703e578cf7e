"""The front of an exported table policy: one input for each column, which it encodes as `predict` does.

Texts are matched with regular expressions, which TensorFlow and ONNX Runtime both run on RE2.
"""

import functools
import keyword
import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_rl.datasets.tables.actions import NO_ACTION
from hvd_rl.datasets.tables.categories import loose, without_zero_fraction
from hvd_rl.datasets.tables.cells import MISSING
from hvd_rl.serving.graph_checks import UNSEEN
from hvd_rl.serving.signature import ServingFunction
from hvd_rl.specs.spaces import ActionSpec, TaskSpec

if TYPE_CHECKING:
    import onnx

_OPSET = 20  # the first with regular expressions. The network's operations mean the same as in 18.


class _Column(NamedTuple):
    """A table's column as an input of the exported model."""

    input_name: str
    column_name: str
    texts: Sequence[str]  # its categories, or the actions; none for a number
    patterns: list[str]  # one for each of those


class RawColumns:
    """Wraps a `ServingFunction`, so that it takes a table's columns in place of the encoded observation and mask."""

    def __init__(
        self, serving: ServingFunction, task: TaskSpec, allowed: str, *, mask_optional: bool
    ) -> None:
        """`allowed` names the column of allowed actions, which only a masked task has.

        A blank cell of it allows nothing, and so is refused, or with `mask_optional` everything.
        """
        self._serving = serving
        self._history_names = [
            spec.name for spec in serving.history_inputs
        ]  # These are passed on as they are.
        taken = [*self._history_names, "next_state"] if self._history_names else []

        def column(name: str, texts: Sequence[str], patterns: list[str]) -> _Column:
            taken.append(_input_name(name, taken))
            return _Column(taken[-1], name, texts, patterns)

        self._features = [
            column(feature.name, feature.categories, _text_patterns(feature.categories))
            for feature in task.observation.features
        ]
        self._columns = list(self._features)
        self._allowed: _Column | None = None
        self._flag_patterns: list[str] = []
        if task.masked:
            patterns = _list_patterns(task.action.names)
            if mask_optional:
                blank = _pattern_of_any(NO_ACTION - {name.casefold() for name in task.action.names})
                patterns = [f"(?:{pattern})|{blank}" for pattern in patterns]
            self._allowed = column(allowed, task.action.names, patterns)
            self._flag_patterns = _flag_patterns(task.action, allowed)
            self._columns.append(self._allowed)

        column_inputs = [
            tf.TensorSpec([None], tf.string if column.patterns else tf.float32, column.input_name)
            for column in self._columns
        ]
        self.inputs = column_inputs + serving.history_inputs
        self.function = tf.function(self._serve, input_signature=self.inputs, autograph=False)

    def _serve(self, *tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        blocks = []
        for feature, cells in zip(self._features, tensors, strict=False):
            if feature.patterns:
                one_hot = _matches(cells, feature.patterns)
                is_known = tf.reduce_any(one_hot, 1, keepdims=True)
                unknown = tf.where(_matches(cells, [_pattern_of_any(MISSING)]), np.nan, UNSEEN)
                blocks.append(tf.where(is_known, tf.cast(one_hot, tf.float32), unknown))
            else:
                blocks.append(cells[:, None])
        inputs = [tf.concat(blocks, 1)]
        if self._allowed:
            cells = tensors[len(self._features)]
            flags = _matches(cells, self._flag_patterns)
            listed = _matches(cells, self._allowed.patterns)
            inputs.append(tf.where(tf.reduce_any(flags, 1, keepdims=True), flags, listed))
        history = tensors[len(self._columns) :]
        return self._serving.function(*inputs, *history)

    def before(self, model: "onnx.ModelProto") -> "onnx.ModelProto":
        """Returns the ONNX model of `ServingFunction` with the same encoding before it.

        The nodes are written out here, because the converter has no form for text.
        """
        from onnx import TensorProto, compose, helper

        policy = compose.add_prefix_graph(model.graph, "Policy/")
        front = _OnnxNodes()
        blocks = []
        for feature in self._features:
            cells = front.add("Unsqueeze", feature.input_name, front.second_axis)
            if feature.patterns:
                is_blank = front.add("RegexFullMatch", cells, pattern=_pattern_of_any(MISSING))
                unknown = front.add("Where", is_blank, front.nan, front.unseen)
                cells = front.rows_or(front.matches(cells, feature.patterns), unknown)
            blocks.append(cells)
        if self._allowed:
            cells = front.add("Unsqueeze", self._allowed.input_name, front.second_axis)
            listed = front.matches(cells, self._allowed.patterns)
            legal = front.rows_or(front.matches(cells, self._flag_patterns), listed)
            front.add("Cast", legal, to=TensorProto.BOOL, output="Policy/mask")
        front.add("Concat", *blocks, axis=1, output="Policy/observation")
        for name in self._history_names:
            front.add("Identity", name, output=f"Policy/{name}")
        front.nodes.extend(policy.node)
        for output in model.graph.output:
            front.add("Identity", f"Policy/{output.name}", output=output.name)

        inputs = [
            helper.make_tensor_value_info(
                column.input_name, TensorProto.STRING if column.patterns else TensorProto.FLOAT, ["batch"]
            )
            for column in self._columns
        ]
        inputs += [value for value in model.graph.input if value.name in self._history_names]
        graph = helper.make_graph(
            front.nodes, model.graph.name, inputs, model.graph.output, policy.initializer
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets)
        )

    def example(self, rows: int) -> dict[str, np.ndarray]:
        """Returns random inputs that pass the model's checks, some of them missing, to check an export with."""
        generator = np.random.default_rng(0)
        example = {}
        for column, values in zip(self._features, self._serving.feature_checks.example(rows).T, strict=True):
            if column.texts:
                texts = generator.choice(column.texts, rows)
                example[column.input_name] = np.where(np.isnan(values), "", texts).astype(object)
            else:
                example[column.input_name] = values.copy()
        if self._allowed:
            example[self._allowed.input_name] = generator.choice(self._allowed.texts, rows).astype(object)
        encoded_example = self._serving.example(rows)
        return example | {name: encoded_example[name] for name in self._history_names}

    def describe(self) -> dict[str, Any]:
        """Returns the description of `ServingFunction`, with the columns as its inputs."""
        description = self._serving.describe()
        inputs = {
            column.input_name: {"dtype": spec.dtype.name, "shape": [None], "column": column.column_name}
            for column, spec in zip(self._columns, self.inputs, strict=False)
        }
        inputs |= {name: description["inputs"][name] for name in self._history_names}
        return description | {"inputs": inputs}


def _matches(cells: tf.Tensor, patterns: list[str]) -> tf.Tensor:
    """Returns which pattern each cell matches, as bool [rows, patterns]."""
    return tf.stack([tf.strings.regex_full_match(cells, pattern) for pattern in patterns], 1)


class _OnnxNodes:
    """A growing list of ONNX nodes. Each method returns the name of the value that it adds."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []

    def constant(self, value: np.ndarray) -> str:
        from onnx import numpy_helper

        return self.add("Constant", value=numpy_helper.from_array(value))

    # These are added on first use, since ONNX Runtime warns of a constant that nothing reads.

    @functools.cached_property
    def second_axis(self) -> str:
        return self.constant(np.array([1], np.int64))

    @functools.cached_property
    def nan(self) -> str:
        return self.constant(np.array(np.nan, np.float32))

    @functools.cached_property
    def unseen(self) -> str:
        return self.constant(np.array(UNSEEN, np.float32))

    def add(self, operation: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        from onnx import helper

        output = output or f"Columns/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, inputs, [output], **attributes))
        return output

    def matches(self, cells: str, patterns: list[str]) -> str:
        """Adds floats [rows, patterns] that are 1 where the cell matches the pattern."""
        from onnx import TensorProto

        columns = [self.add("RegexFullMatch", cells, pattern=pattern) for pattern in patterns]
        return self.add("Cast", self.add("Concat", *columns, axis=1), to=TensorProto.FLOAT)

    def rows_or(self, matches: str, fallback: str) -> str:
        """Adds `matches`, with `fallback` in each row that matches no pattern."""
        from onnx import TensorProto

        any_match = self.add("Cast", self.add("ReduceMax", matches, self.second_axis), to=TensorProto.BOOL)
        return self.add("Where", any_match, matches, fallback)


def _text_patterns(texts: Sequence[str]) -> list[str]:
    """Returns a pattern for each text, which matches the cells that `indices_among` gives to it.

    Letter case, spacing and a code's `.0` count only if they tell two of the texts apart.
    """
    codes = list(map(without_zero_fraction, texts))
    if len(set(map(loose, codes))) < len(texts):
        return [rf"[\s\pZ]*(?:{_literal(text)})[\s\pZ]*" for text in texts]
    patterns = []
    for code in codes:
        pattern = re.sub(r"\s+", r"[\\s\\pZ]+", _literal(code))
        if re.fullmatch(r"-?\d+", code):
            pattern += r"(?:[.,]00?)?"
        patterns.append(rf"[\s\pZ]*(?i:{pattern})[\s\pZ]*")
    return patterns


def _pattern_of_any(words: frozenset[str]) -> str:
    """Returns a pattern that matches each of these words, in any letter case and with any padding."""
    return rf"[\s\pZ]*(?i:{'|'.join(map(_literal, sorted(words)))})[\s\pZ]*"


def _literal(text: str) -> str:
    """Returns a pattern for the text, with its accents composed or not. RE2 takes escapes only of punctuation."""
    forms = sorted({unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)})
    return "|".join(re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", form) for form in forms)


def _list_patterns(actions: Sequence[str]) -> list[str]:
    """Returns a pattern for each action, which matches the cells that list it."""
    marks = "|" + "".join(mark for mark in ",;'\"" if not any(mark in action for action in actions))
    return [
        rf"(?s)(?:.*[{marks}]|\s*[\[{{])?{pattern}(?:[{marks}].*|[\]}}]\s*)?"
        for pattern in _text_patterns(actions)
    ]


def _flag_patterns(action: ActionSpec, column: str) -> list[str]:
    """Returns a pattern for each action, which matches the lists of flags in which its flag is set."""
    true = r"(?:1(?:\.0)?|true)"
    false = r"(?:0(?:\.0)?|false)"
    gap = r"[\s,;|]+"
    # As in `read_masks`, `0|1` may list the actions 0 and 1 instead.
    if action.count <= 2 and "mask" not in column.lower() and {"0", "1"} & set(action.names):
        true = "true"
        false = "false"
    flag = f"(?:{true}|{false})"
    patterns = []
    for index in range(action.count):
        flags = [true if position == index else flag for position in range(action.count)]
        patterns.append(rf"(?i)[\s\[{{]*{gap.join(flags)}[\s\]}}]*")
    return patterns


def _input_name(column: str, taken: Sequence[str]) -> str:
    """Returns a name for a signature's input, which has to be a lower-case identifier and no output's name."""
    name = re.sub(r"[^a-z0-9]", "_", column.lower())
    if not name[:1].isalpha():
        name = f"column_{name}"
    while name in (*taken, "action", "q_values", "self") or keyword.iskeyword(name):
        name += "_"
    return name
