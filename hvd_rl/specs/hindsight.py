"""The columns that hindsight replay (Andrychowicz et al., 2017) adds to a row.

Only the env can say what a step is worth under another goal, and a row never changes once it is written. So each
step's row names some steps of its episode up to itself, with what they earn if the goal is the one that it achieved.
"""

from hvd_rl.specs.rows import Column

ACHIEVED_GOAL = "achieved_goal"
DESIRED_GOAL = "desired_goal"

# These three have an entry for each of the steps that the row names.
SPAN = "hindsight/span"  # the steps from that one to this, both included; 0 in a row that names none
REWARD = "hindsight/reward"
END = "hindsight/end"
GOES_ON, TERMINATES, REACHES_GOAL = range(
    3
)  # the last terminates if the env's real episodes do at their goal

# What the row's own step did at its real goal.
AT_GOAL = "hindsight/at_goal"
NOT_THERE, WENT_ON, TERMINATED = range(3)


def hindsight_columns(goals: int) -> dict[str, Column]:
    if not goals:
        return {}
    return {
        SPAN: Column((goals,), "uint16"),
        REWARD: Column((goals,), "float32"),
        END: Column((goals,), "uint8"),
        AT_GOAL: Column((), "uint8"),
    }


def is_goal_field(name: str, goal: str) -> bool:
    """Returns whether a column is an observation's goal of this kind, or an array inside that."""
    return name.split("/")[:2] == ["observation", goal]


def achieved_twin(desired_field: str) -> str:
    """Returns the column of the achieved goal that stands for this one of the desired goal."""
    return desired_field.replace(DESIRED_GOAL, ACHIEVED_GOAL, 1)
