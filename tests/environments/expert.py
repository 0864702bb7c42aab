"""Policies for ALFWorld that, like a model, see only the prompts."""

import random
import re

from tests.environments.games import say

_APPLIANCES = {"clean": "sinkbasin", "heat": "microwave", "cool": "fridge"}


def admissible(prompt):
    return re.findall(r"'(.+?)'", prompt.rpartition("Admissible actions:")[2])


class Expert:
    """Searches the room in order, and remembers where it saw the target and the lamp."""

    def __init__(self, seed):
        self._plan = None

    def __call__(self, prompt):
        self._actions = admissible(prompt)
        self._text = re.search(r"you observe: (.*)\nAdmissible", prompt, re.DOTALL)[1]
        self._plan = self._plan or self._solve(re.search(r"task is to: (.*)\.", prompt)[1])
        return next(self._plan)

    def _solve(self, goal):
        *_, place = words = goal.replace(" hot ", " heat ").split()
        thing = re.search(r"\b(?:at|the|a clean|a hot|a cool|a|some|two) (\w+)", goal)[1]
        self._rooms = [action[6:] for action in self._actions if action.startswith("go to")]
        self._seen, self._here = {}, None
        destination = next((room for room in self._rooms if room.split()[0] == place), None)
        for _ in range(2 if "two" in words else 1):
            yield from self._find(thing, avoid=place)
            take = next(action for action in self._actions if action.startswith(f"take {thing} "))
            held = " ".join(take.split()[1:3])
            self._seen[self._here] = self._seen[self._here].replace(held, "")
            yield take
            for verb in _APPLIANCES.keys() & words:
                yield from self._go(f"{_APPLIANCES[verb]} 1")
                yield f"{verb} {held} with {self._here}"
            if place == "desklamp":
                yield from self._find(place, avoid="")
                yield "use desklamp 1"
            else:
                yield from self._go(destination)
                yield f"move {held} to {destination}"

    def _find(self, thing, avoid):
        rooms = [room for room in self._rooms if room.split()[0] != avoid]
        known = [room for room in rooms if f"a {thing} " in self._seen.get(room, "")]
        for room in known + [room for room in rooms if room not in self._seen]:
            yield from self._go(room)
            if f"a {thing} " in self._seen[room]:
                return

    def _go(self, room):
        if room != self._here:
            yield f"go to {room}"
            if f"open {room}" in self._actions:
                yield f"open {room}"
            self._here, self._seen[room] = room, self._text


class Random:
    def __init__(self, seed):
        self._rng = random.Random(seed)

    def __call__(self, prompt):
        return self._rng.choice(admissible(prompt))


def play(pool, policy, seeds, max_turns=30):
    """Returns each seed's turns."""
    players = {seed: policy(seed) for seed in seeds}
    episodes = {seed: [turn] for seed, turn in pool.reset({seed: seed for seed in seeds}).items()}
    for _ in range(max_turns):
        running = {seed: turns[-1] for seed, turns in episodes.items() if not turns[-1].done}
        responses = {seed: say(players[seed](turn.prompts[0])) for seed, turn in running.items()}
        for seed, turn in pool.step(responses).items():
            episodes[seed].append(turn)
    failures = [turns[-1].failure for turns in episodes.values() if turns[-1].failure]
    assert not failures, failures
    return episodes
