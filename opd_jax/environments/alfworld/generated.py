"""Generates an endless set of games: small rooms, each with a task of one of ALFWorld's types."""

import dataclasses
import hashlib
import random
import zlib
from typing import NamedTuple

from opd_jax.environments.alfworld import engine
from opd_jax.environments.alfworld.engine import SPLITS, Game
from opd_jax.errors import UserError

_SIZES = {"receptacles": (3, 40), "objects": (2, 80)}
_FINGERPRINT_GAMES = 60

_OPENABLE = ("Cabinet", "Drawer", "Fridge", "Microwave")
_SURFACES = ("CounterTop", "DiningTable", "Shelf", "SideTable")
_FURNITURE = (*_SURFACES, "Cabinet", "Drawer")
_FOOD = ("Apple", "Bread", "Egg", "Potato", "Tomato")
_DISHES = ("Bowl", "Cup", "Mug", "Plate")
_CUTLERY = ("Fork", "Ladle", "Spatula", "Spoon")
_BELONGINGS = ("Book", "CD", "CellPhone", "KeyChain", "Pen", "Pencil", "Vase", "Watch")
LAMP = "DeskLamp"


class GeneratedGames:
    """Consecutive seeds take the task types in turn."""

    count = None

    def __init__(self, split: str, kinds: tuple[str, ...], receptacles: int, objects: int) -> None:
        for option, size in (("receptacles", receptacles), ("objects", objects)):
            least, most = _SIZES[option]
            if not isinstance(size, int) or not least <= size <= most:
                raise UserError(
                    f"ALFWorld's option {option} must be a whole number from {least} to {most}, "
                    f"not {size!r}."
                )
        self.kinds = kinds
        self._split = split
        self._size = receptacles, objects

    def game(self, seed: int) -> Game:
        rng = random.Random(f"{self._split} {seed}")
        kind = self.kinds[seed % len(self.kinds)]
        while True:
            household = _draw(rng, kind, *self._size)
            # A room's content decides its split, so no seed of another split can draw it too.
            if SPLITS[zlib.crc32(repr(household).encode()) % len(SPLITS)] == self._split:
                goal = _goal_sentence(rng, household)
                origin = f"the generated game of seed {seed}"
                return Game(origin, kind, goal, _pddl_problem(household), *engine.packaged_rules())

    @property
    def fingerprint(self) -> str:
        games = [self.game(seed) for seed in range(_FINGERPRINT_GAMES)]
        return hashlib.sha256(repr(games).encode()).hexdigest()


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
    """Describes a room and its task. Both lists are sorted, so rooms that look alike are equal.

    Attributes:
        target: The type of object that the task is about.
        destination: The type of receptacle that it must end in, or the lamp.
        receptacles: Each one's type, and the types of the objects in it.
    """

    kind: str
    target: str
    destination: str
    receptacles: tuple[tuple[str, tuple[str, ...]], ...]


def _draw(rng: random.Random, kind: str, receptacles: int, objects: int) -> Household:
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


def _goal_sentence(rng: random.Random, household: Household) -> str:
    """Writes the goal in one of the two phrasings that the published games have for each type."""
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


def _pddl_problem(household: Household) -> str:
    # The domain's actions name these types, so every problem must declare them.
    declared = {f"{treatment.appliance}Type": "rtype" for treatment in TREATMENTS.values()}
    declared |= {"KnifeType": "otype", "ButterKnifeType": "otype"}
    declared |= {"agent1": "agent", "middle": "location"}
    facts = ["atLocation agent1 middle"]
    for index, (kind, held) in enumerate(household.receptacles):
        # ALFWorld shows an id as its part before `_bar_`, and a number.
        receptacle, place = f"{kind}_bar_{index}", f"place{index}"
        if kind == "SinkBasin":
            receptacle = f"Sink_bar_{index}_bar_SinkBasin"
        declared |= {receptacle: "receptacle", place: "location", f"{kind}Type": "rtype"}
        facts += [
            f"receptacleType {receptacle} {kind}Type",
            f"receptacleAtLocation {receptacle} {place}",
        ]
        facts += [f"openable {receptacle}"] if kind in _OPENABLE else []
        for slot, thing in enumerate(held):
            name = f"{thing}_bar_{index}_bar_{slot}"
            declared |= {name: "object", f"{thing}Type": "otype"}
            facts += [
                f"objectType {name} {thing}Type",
                f"inReceptacle {name} {receptacle}",
                f"objectAtLocation {name} {place}",
                f"{'toggleable' if thing == LAMP else 'pickupable'} {name}",
                *(f"{t.ability} {name}" for t in TREATMENTS.values() if thing in t.things),
                *(f"canContain {other}Type {thing}Type" for other, _ in household.receptacles),
            ]
    objects = "\n".join(f"{name} - {kind}" for name, kind in declared.items())
    initial = "\n".join(f"({fact})" for fact in dict.fromkeys(facts))
    return (
        "(define (problem household) (:domain alfred)\n"
        f"(:objects\n{objects})\n(:init\n{initial})\n(:goal {_pddl_goal(household)}))\n"
    )


def _pddl_goal(household: Household) -> str:
    variables = "?o - object ?r - receptacle"
    facts = [f"objectType ?o {household.target}Type"]
    if household.kind == "look_at_obj_in_light":
        variables += " ?lamp - object ?l - location"
        facts += ["holds agent1 ?o", f"objectType ?lamp {LAMP}Type", "isToggled ?lamp"]
        facts += ["inReceptacle ?lamp ?r", "receptacleAtLocation ?r ?l", "atLocation agent1 ?l"]
    else:
        facts += ["inReceptacle ?o ?r", f"receptacleType ?r {household.destination}Type"]
    if household.kind in TREATMENTS:
        facts.append(f"{TREATMENTS[household.kind].result} ?o")
    if household.kind == "pick_two_obj_and_place":
        variables += " ?p - object"
        facts += [f"objectType ?p {household.target}Type", "inReceptacle ?p ?r", "not (= ?o ?p)"]
    return f"(exists ({variables}) (and {' '.join(f'({fact})' for fact in facts)}))"
