"""Writes a household as a problem in ALFWorld's PDDL domain."""

from opd_jax.environments.alfworld.households import LAMP, TREATMENTS, Household, is_openable


def problem(household: Household) -> str:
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
        facts += [f"openable {receptacle}"] if is_openable(kind) else []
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
        f"(:objects\n{objects})\n(:init\n{initial})\n(:goal {_goal(household)}))\n"
    )


def _goal(household: Household) -> str:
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
