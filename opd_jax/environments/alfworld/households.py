"""Draws small rooms, each with a task of one of ALFWorld's six types that can be done in it."""

import dataclasses
import random
from typing import NamedTuple

_OPENABLE = ("Cabinet", "Drawer", "Fridge", "Microwave")
_SURFACES = ("CounterTop", "DiningTable", "Shelf", "SideTable")
_FURNITURE = (*_SURFACES, "Cabinet", "Drawer")
_FOOD = ("Apple", "Bread", "Egg", "Potato", "Tomato")
_DISHES = ("Bowl", "Cup", "Mug", "Plate")
_CUTLERY = ("Fork", "Ladle", "Spatula", "Spoon")
_BELONGINGS = ("Book", "CD", "CellPhone", "KeyChain", "Pen", "Pencil", "Vase", "Watch")
LAMP = "DeskLamp"


class _Treatment(NamedTuple):
    verb: str
    adjective: str
    appliance: str
    ability: str
    result: str
    things: tuple[str, ...]


TREATMENTS = {
    "pick_clean_then_place_in_recep": _Treatment(
        "clean", "clean", "SinkBasin", "cleanable", "isClean", _FOOD + _DISHES + _CUTLERY
    ),
    "pick_heat_then_place_in_recep": _Treatment(
        "heat", "hot", "Microwave", "heatable", "isHot", _FOOD + _DISHES
    ),
    "pick_cool_then_place_in_recep": _Treatment(
        "cool", "cool", "Fridge", "coolable", "isCool", _FOOD + _DISHES
    ),
}


@dataclasses.dataclass(frozen=True)
class Household:
    """A room and its task. Both lists are sorted, so rooms that look alike are equal.

    Attributes:
        target: The type of object that the task is about.
        destination: The type of receptacle that it must end in, or the lamp.
        receptacles: Each one's type, and the types of the objects in it.
    """

    kind: str
    target: str
    destination: str
    receptacles: tuple[tuple[str, tuple[str, ...]], ...]


def is_openable(receptacle: str) -> bool:
    return receptacle in _OPENABLE


def draw(rng: random.Random, kind: str, receptacles: int, objects: int) -> Household:
    """Needs 3 receptacles and 2 objects, for an appliance and for two of a kind or a lamp."""
    treatment = TREATMENTS.get(kind)
    lit = kind == "look_at_obj_in_light"
    things = _BELONGINGS if lit else _FOOD + _DISHES + _CUTLERY + _BELONGINGS
    target = rng.choice(treatment.things if treatment else things)
    last = rng.choice(_SURFACES if lit else _FURNITURE)
    # No target starts in a receptacle of the destination's type, where the task would be half done.
    room = [rng.choice([other for other in _FURNITURE if other != last]), last]
    room += [treatment.appliance] if treatment else []
    room += rng.choices(_FURNITURE, k=receptacles - len(room))
    contents: list[list[str]] = [[] for _ in room]
    sources = [i for i, name in enumerate(room) if name in _FURNITURE and name != last]
    for _ in range(2 if kind == "pick_two_obj_and_place" else 1):
        contents[rng.choice(sources)].append(target)
    if lit:
        contents[1].append(LAMP)
    others = [thing for thing in things if thing != target]
    for _ in range(objects - sum(map(len, contents))):
        rng.choice(contents).append(rng.choice(others))
    filled = sorted((name, tuple(sorted(held))) for name, held in zip(room, contents, strict=True))
    return Household(kind, target, LAMP if lit else last, tuple(filled))


def goal_sentence(rng: random.Random, household: Household) -> str:
    """In one of the two phrasings that the published games have for each type."""
    thing, place = household.target.lower(), household.destination.lower()
    if treatment := TREATMENTS.get(household.kind):
        forms = (
            f"put a {treatment.adjective} {thing} in {place}",
            f"{treatment.verb} some {thing} and put it in {place}",
        )
    elif household.kind == "look_at_obj_in_light":
        forms = f"look at {thing} under the {place}", f"examine the {thing} with the {place}"
    elif household.kind == "pick_two_obj_and_place":
        forms = f"put two {thing} in {place}", f"find two {thing} and put them in {place}"
    else:
        forms = f"put a {thing} in {place}", f"put some {thing} on {place}"
    return rng.choice(forms)
