"""What the engine plays, wherever it came from."""

import dataclasses

KINDS = (
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
)
SPLITS = ("train", "valid_seen", "valid_unseen")
# Where the grammar in ALFWorld's package leaves room for the goal.
GOAL_SLOT = "UNKNOWN GOAL"


@dataclasses.dataclass(frozen=True)
class Game:
    """Its grammar keeps `GOAL_SLOT`, so that all games share one and it is parsed once."""

    origin: str
    kind: str
    goal: str
    problem: str
    domain: str
    grammar: str
