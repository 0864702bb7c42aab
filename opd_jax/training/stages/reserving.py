"""This settles what each stage evaluates on before any stage trains, so that none trains on it."""

import dataclasses
import functools
import logging
import operator
from collections.abc import Collection, Iterable

from opd_jax.config import schema, validation
from opd_jax.config.schema import plain
from opd_jax.config.stages import Stage, Stages, about_stage, first_hand
from opd_jax.data import loading, orders, overlap
from opd_jax.data.overlap import Keys, Reserved
from opd_jax.evaluation import games
from opd_jax.setup import separation
from opd_jax.workdir import record
from opd_jax.workdir.ledger import Ledger

_log = logging.getLogger(__name__)


class Reservations:
    """The ledger keeps them, so that a finished stage's data is read again only for a new one."""

    def __init__(self, stages: Stages, ledger: Ledger, due: Collection[str]) -> None:
        self._stages, self._ledger, self._due = stages, ledger, set(due)
        self._by_stage = {
            name: Reserved.from_plain_data(saved)
            for name, saved in ledger.reserved.items()
            if name in stages
        }
        training = [stage for stage in stages.values() if stage.command == "train"]
        # A stage that has begun has chosen already, and written data is chosen from last.
        training.sort(key=lambda stage: (bool(_writers(stage)), stage.name not in ledger.begun))
        self._unsettled = [s for s in training if s.name in due or s.name not in self._by_stage]

    def update(self) -> None:
        """Settles every stage whose data exists. Raises if a finished one trained on any of it."""
        known, settled = _joined(self._by_stage.values()), set(self._by_stage)
        for stage in list(self._unsettled):
            with about_stage(stage.name):
                if all(map(self._made, _writers(stage))):
                    self._by_stage[stage.name] = self._of_stage(stage)
                    self._unsettled.remove(stage)
                else:
                    self._by_stage[stage.name] = self._before_writing(stage)
        for name in [name for name in self._by_stage if name in self._ledger.finished]:
            others = self.by_others(self._stages[name])
            is_news = others.keys - known.keys or (others | known).games != known.games
            if is_news or name not in settled:
                with about_stage(name):
                    self._require_untrained(self._stages[name], others)
        self._ledger.reserved = {name: r.as_plain_data() for name, r in self._by_stage.items()}

    def finished(self, stage: Stage) -> None:
        self._due.discard(stage.name)

    def by_others(self, stage: Stage) -> Reserved:
        """A stage that holds out written rows needs responses to them, so those are written."""
        others = _joined(
            Reserved({}, own.benchmarks, own.games).of(f"the stage {name}")
            if stage.name in self._origins(self._stages[name])
            else own.of(f"the stage {name}")
            for name, own in self._by_stage.items()
            if name != stage.name
        )
        return dataclasses.replace(others, among=self._heldout(stage))

    def _heldout(self, stage: Stage) -> Keys:
        return Reserved(self._by_stage.get(stage.name, Reserved()).heldout).keys

    def _made(self, name: str) -> str:
        found = name not in self._due and self._ledger.output(self._stages[name])
        return str(found or "")

    def _settings(self, stage: Stage) -> schema.Settings:
        values = stage.config(lambda name: self._made(name) or first_hand(self._stages, name))
        return validation.resolve(values, needs_teacher=stage.command == "train")

    def _origins(self, stage: Stage) -> list[str]:
        """Lists the stages that write this one's data, and then those that write theirs."""
        writers = _writers(stage)
        return writers + [name for one in writers for name in self._origins(self._stages[one])]

    def _of_stage(self, stage: Stage) -> Reserved:
        settings, begun = self._settings(stage), record.read(self._ledger.folder(stage.name))
        if _writers(stage) or begun:
            return separation.reserved_by(settings, self._heldout(stage), begun)
        # Stages hold out the same prompts wherever they can, whatever their other settings.
        settled = [s for s in self._stages.values() if s not in self._unsettled and not _writers(s)]
        shared = Keys().union(*map(self._heldout, settled))
        if self._ledger.begun:  # Those have left out what this one chose then.
            shared |= self._heldout(stage)
        return separation.reserved_by(settings, shared, must_fill=True)

    def _before_writing(self, stage: Stage) -> Reserved:
        """If training comes before the data is written, the prompts to hold out are chosen now."""
        settings = self._settings(stage)
        without = plain(settings)
        for key in stage.references():
            if key.endswith("data.source"):
                functools.reduce(operator.getitem, key.split(".")[:-1], without)["holdout"] = 0
        reserved = separation.reserved_by(validation.resolve(without))
        earlier = list(self._stages.values())[: list(self._stages).index(stage.name)]
        count = max(task.holdout for task in validation.by_task(settings).values())
        if not count or all(other.command == "write" for other in earlier):
            return reserved
        chosen = self._by_stage.get(stage.name, Reserved()).heldout
        if chosen or stage.name in self._ledger.begun:
            return Reserved(chosen) | reserved
        chosen_keys, taken = Keys(), self.by_others(stage).keys
        for name in self._origins(stage):
            if not _writers(self._stages[name]):
                writing = self._settings(self._stages[name])
                keys_N2 = overlap.keys(loading.load(writing.data))
                rows = orders.holdout_order(settings.data.holdout_seed, len(keys_N2))
                rows = rows[rows < (writing.write.max_problems or len(keys_N2))]
                rows = rows[~overlap.among(keys_N2[rows], taken)][:count]
                chosen_keys |= overlap.identifying(keys_N2, rows)
        return Reserved({"the held-out written prompts": chosen_keys}) | reserved

    def _require_untrained(self, stage: Stage, reserved: Reserved) -> None:
        begun = record.read(self._ledger.folder(stage.name))
        if not begun or not all(map(self._made, _writers(stage))):
            return
        # What a stage holds out is fixed once it has begun, and going on changes no prompt.
        waiting = _joined(
            own.of(f"the stage {name}")
            for name, own in self._by_stage.items()
            if name not in self._ledger.begun
        )
        avoidable = Reserved(waiting.heldout, reserved.benchmarks)
        for name, task in validation.by_task(self._settings(stage)).items():
            before = begun.of_task(name)
            if task.environment.name and reserved.games:
                count = reserved.games.get(games.training_key(task.environment), 0)
                separation.require_games_unplayed(count, before)
            elif not task.environment.name and reserved.keys:
                keys_N2 = overlap.keys(loading.load(task.data))
                untrained = overlap.from_text(before.left_out) | self._heldout(stage)
                keys_N2 = keys_N2[~overlap.among(keys_N2, untrained)]
                if counts := separation.by_cause(keys_N2, avoidable):
                    raise separation.leak(counts, separation.ways_out(counts, avoidable))
                if counts := separation.by_cause(keys_N2, reserved):
                    _log.warning(
                        "The finished stage %s had problems in its data that are held out: %s. "
                        "Those held-out scores flatter the student. A new --workdir has fair ones.",
                        *(stage.name, separation.listing(counts)),
                    )


def _writers(stage: Stage) -> list[str]:
    return [name for key, name in stage.references().items() if key.endswith("data.source")]


def _joined(parts: Iterable[Reserved]) -> Reserved:
    return functools.reduce(operator.or_, parts, Reserved())
