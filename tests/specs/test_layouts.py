import json

import pytest

from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

CLEAR = {
    "HWC": [(84, 84, 4), (210, 160, 3), (10, 10, 4), (10, 10, 7), (7, 7, 3), (6, 7, 3), (20, 10, 1), (8, 8, 111)],
    "CHW": [(1, 84, 84), (3, 210, 160), (3, 32, 32), (4, 10, 10), (2, 3, 3), (3, 6, 7), (17, 19, 19), (6, 24, 32)],
    "FHWC": [(4, 48, 48, 3), (4, 10, 10, 4), (2, 7, 7, 3), (32, 84, 84, 1)],
    "FCHW": [(4, 3, 48, 48), (2, 1, 84, 84)],
    "none": [(), (4,), (2, 2, 2, 2), (2, 3, 4, 5, 6)],
}  # fmt: skip


@pytest.mark.parametrize(("layout", "shapes"), CLEAR.items())
def test_a_usual_shape_is_read_without_a_warning(layout, shapes):
    fields = [Field((), shape, "uint8") for shape in shapes]
    assert [(field.layout, field.layout_warning) for field in fields] == [(layout, None)] * len(shapes)


@pytest.mark.parametrize(
    ("shape", "reading"),
    [
        ((8, 8, 8), "8 x 8 with channels last"),
        ((5, 9, 26), "5 x 9 with channels last"),
        ((12, 8, 8), "8 x 8 with channels first"),
        ((3, 5, 8), "5 x 8 with channels first"),
    ],
)
def test_a_doubtful_shape_says_how_it_is_read(shape, reading):
    assert reading in Field((), shape, "uint8").layout_warning


def test_a_stored_reading_survives_being_stored_again():
    task = TaskSpec(ObservationSpec((Field((), (3, 8, 8), "uint8"),)), ActionSpec(2))
    data = json.loads(json.dumps(task.to_json()))
    assert TaskSpec.from_json(data) == task
    old = TaskSpec.from_json(data | {"layouts": ["HWC"]})  # the shape alone suggests CHW
    assert old != task
    assert TaskSpec.from_json(old.to_json()) == old
    assert task.read_as(old) == old
    # A recorded dataset has no weights to keep, so it gets today's reading.
    assert ObservationSpec.from_json(old.observation.to_json()) == task.observation
