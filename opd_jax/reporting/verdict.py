"""Says in words what the numbers support. A change counts only if its interval excludes zero."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from opd_jax.config.overrides import as_flags
from opd_jax.reporting import wording
from opd_jax.reporting.changes import ScoreChange, ScoreHistory
from opd_jax.reporting.runs import Track, describe_not_finite, find_breakdown, mapping

_SEVERITIES = ("error", "warning", "info")
# Long healthy answers repeat a third of their 3-grams, so it is the rise that tells.
_REPETITION_RISE = 0.2
_MOSTLY_TRUNCATED = 0.5
_RECENT_STEPS = 10


@dataclasses.dataclass(frozen=True)
class Concern:
    severity: str
    origin: str
    message: str
    cause: str = ""
    fix: str = ""
    evidence: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Verdict:
    track: Track
    # good, neutral, warning or bad.
    tone: str
    headline: str
    reasons: list[str]
    concerns: list[Concern]


def judge(track: Track, scores: Sequence[ScoreHistory]) -> Verdict:
    # One of five benchmarks moves by chance too often, so their mean decides.
    parts = [part for score in scores for part in score.parts]
    deciding = [score for score in scores if score not in parts]
    concerns = [*_of_seeds(track, scores)] if track.seeds else _concerns(track)
    concerns.sort(key=lambda concern: _SEVERITIES.index(concern.severity))
    if broken := find_breakdown(track):
        return Verdict(track, "bad", broken.headline, broken.reasons, concerns)
    tone, headline = _outcome(track, deciding)
    if serious := sum(concern.severity != "info" for concern in concerns):
        tone = "bad" if tone == "bad" else "warning"
        headline += f" See the {wording.counted(serious, 'warning').removeprefix('1 ')}."
    reasons = [_describe(score) for score in deciding]
    reasons += [_describe(part) for part in parts if part.progress < 0]
    if not any(score.change for score in deciding):
        reasons += _without_evaluations(track, scores)
    return Verdict(track, tone, headline, reasons, concerns)


def _concerns(track: Track) -> list[Concern]:
    return [*_alarms(track), *_observations(track), *_findings(track)]


def _of_seeds(track: Track, scores: Sequence[ScoreHistory]) -> Iterator[Concern]:
    """Yields what limits the mean, and each run's warnings."""
    if track.lost:
        message = f"The means leave out {', '.join(track.lost)}, so they flatter these settings."
        yield Concern("warning", "Broken down", message)
    if any(own.run.step > track.run.step for own in track.seeds):
        message = f"The means end at step {track.run.step:,}, where {track.run.name} is."
        yield Concern("info", "Uneven runs", message)
    if any(not score.source and score.has_other_problems(score) for score in scores):
        message = (
            "These runs held out different prompts, so their scores differ by more than the seed. "
            "Each is paired only with evaluations on its own prompts."
        )
        yield Concern("info", "Held-out prompts", message)
    for own in track.seeds:
        for concern in (concern for concern in _concerns(own) if concern.severity != "info"):
            yield dataclasses.replace(concern, origin=f"{own.run.name}: {concern.origin}")


def compare(scores: Sequence[Sequence[ScoreHistory]]) -> list[str]:
    """Ranks each track's last scores against those of the first other track with the same task."""
    sentences, baselines = [], dict[tuple[str, str], ScoreHistory]()
    for own in scores:
        parts = [part for score in own for part in score.parts]
        for score in (score for score in own if not find_breakdown(score.track)):
            base = baselines.setdefault((score.track.task, score.metric), score)
            if base is not score and score not in parts and _can_rank(score, base):
                sentences.append(_ranking(score, base))
    return sentences


def _can_rank(score: ScoreHistory, base: ScoreHistory) -> bool:
    """A KL is a distance from one teacher."""
    is_same = _teacher(score.track) == _teacher(base.track)
    return not score.is_kl or (is_same and not _has_moving_teacher(score.track))


def _teacher(track: Track) -> list[str]:
    weights = track.setting("teacher.weights", "own")
    model = track.setting("teacher.model" if weights == "own" else "student.model")
    prompt = [track.setting(f"teacher.{key}", "") for key in ("template", "system_prompt")]
    return [weights, model, *prompt]


def _ranking(score: ScoreHistory, base: ScoreHistory) -> str:
    own, theirs = _standing(score), _standing(base)
    if not (change := score.minus(base, base.last)):
        why = " They held out different prompts, or had different graders." * (
            not score.source and score.has_other_problems(base)
        )
        return f"{score.title}: {own} and {theirs} cannot be compared on the same problems.{why}"
    relation = {1: "higher than", -1: "lower than", 0: "within the noise of"}[change.sign]
    text = f"{score.title}: {own} is {relation} {theirs}: {_amount(change, score)}."
    if lost := [*score.track.lost, *base.track.lost]:
        text += f" That leaves out {', '.join(lost)}, which broke down."
    return text


def _standing(score: ScoreHistory) -> str:
    track, value = score.track, wording.score(score.at(score.last).value, score.is_share)
    over = f", the mean of {len(track.seeds)} seeds" * bool(track.seeds)
    return f"{track.title} ({value} at step {score.last:,}{over})"


def _outcome(track: Track, scores: Sequence[ScoreHistory]) -> tuple[str, str]:
    accuracy, closeness = (
        {score.progress for score in scores if score.change and score.is_kl == wanted}
        for wanted in (False, True)
    )
    if {1, -1} <= accuracy:
        return "warning", "The student improved on one evaluation and got worse on another."
    if -1 in accuracy:
        return "bad", "The student got worse."
    if 1 in accuracy:
        return "good", "The student improved."
    nouns = " or ".join(sorted({s.noun for s in scores if s.change and not s.is_kl}))
    unshown = f", with no measurable change in {nouns}." if accuracy else "."
    if -1 in closeness:
        return "bad", f"The student moved away from the teacher{unshown}"
    if 1 in closeness:
        return (
            "neutral" if accuracy else "good",
            f"The student moved closer to the teacher{unshown}",
        )
    if accuracy or closeness:
        return "neutral", f"No measurable change{'' if track.run.is_finished else ' so far'}."
    if not track.steps:
        return "neutral", "No training step is logged."
    if track.run.is_finished or not track.setting("eval.every"):
        return "neutral", "The evaluations cannot say whether the student improved."
    return "neutral", "Too early to tell."


def _describe(score: ScoreHistory) -> str:
    before, after = (
        wording.score(score.at(step).value, score.is_share) for step in (score.first, score.last)
    )
    if score.first == score.last:
        text = f"{score.title} is {after} at step {score.last:,}"
        bounds = wording.interval(score.at(score.last), score.is_share)
        text += f" (95% interval {bounds})." if bounds else "."
    else:
        sign = score.change.sign if score.change else 0
        verb = {1: "rose", -1: "fell", 0: "went"}[sign]
        since = f" since step {score.first:,}" if score.first else ""
        move = f"stayed at {after}" if before == after else f"{verb} from {before} to {after}"
        text = f"{score.title} {move}{since}"
        if not score.change:
            text += ". The saved answers give no interval, so that may be noise."
        else:
            text += f"{'' if sign else ', within the noise'}: {_amount(score.change, score)}."
    if score.first > min(score.track.metrics[score.metric]):
        text += " Earlier evaluations had other problems or settings."
    if score.teacher:
        text += f" The teacher scores {score.teacher.value:.1%}"
        if score.progress > 0 and score.gap_recovery is not None:
            text += f", so the student recovered {score.gap_recovery:.0%} of the gap"
        elif score.change and score.lacks_gap:
            text += ", which is not clearly better than the student began"
        text += "."
    elif recovered := [p for p in score.parts if p.progress > 0 and p.gap_recovery is not None]:
        shares = ", ".join(f"{part.gap_recovery:.0%} on {part.source}" for part in recovered)
        text += f" Of the gap to the teacher, it recovered {shares}." * (score.progress > 0)
    if score.metric == "eval/kl" and _has_moving_teacher(score.track):
        text += " This teacher follows the student's weights, so the KL is no fixed yardstick."
    return text


def _has_moving_teacher(track: Track) -> bool:
    return track.setting("teacher.weights") in ("live", "ema")


def _amount(change: ScoreChange, score: ScoreHistory) -> str:
    unit = " points" if score.is_share else ""
    bounds = wording.interval(change, score.is_share, is_difference=True) or "unbounded"
    return f"{wording.difference(change.value, score.is_share)}{unit} (95% interval {bounds})"


def _without_evaluations(track: Track, scores: Sequence[ScoreHistory]) -> Iterator[str]:
    # A policy gradient's loss has no meaning of its own.
    name = "rollout/reward" if track.setting("objective.name") == "grpo" else "train/loss"
    values = list(track.metrics.get(name, {}).values())
    if (count := min(len(values) // 2, _RECENT_STEPS)) > 1:
        early, late = (statistics.fmean(part) for part in (values[:count], values[-count:]))
        yield (
            f"The training {name.partition('/')[2]} averaged {wording.number(early)} over the "
            f"first {count} steps and {wording.number(late)} over the last {count}. It is "
            "measured on changing prompts, so it is no evaluation."
        )
    if len(losses := list(track.metrics.get("eval/loss", {}).values())) > 1:
        before, after = (wording.number(loss) for loss in (losses[0], losses[-1]))
        yield f"The held-out loss went from {before} to {after}. It has no interval."
    if track.steps and not scores:
        was_on = any(name.startswith("eval/") for name in track.metrics)
        yield (
            "No evaluation was graded. Name benchmarks in eval.sources."
            if was_on
            else "Training evaluated nothing. Set eval.every, and name benchmarks in eval.sources."
        )


def _alarms(track: Track) -> Iterator[Concern]:
    for alarm in track.alarms:
        yield Concern(
            "warning",
            f"Alarm at step {alarm.get('step')}",
            str(alarm.get("message") or alarm.get("kind")),
            str(alarm.get("cause") or ""),
            as_flags(mapping(alarm.get("fix"))),
        )


def _findings(track: Track) -> Iterator[Concern]:
    for finding in track.run.findings:
        severity, evidence = finding.get("severity"), mapping(finding.get("evidence"))
        stage, fix = finding.get("stage"), mapping(finding.get("fix"))
        is_own = not stage or stage == track.run.stage
        if is_own and finding.get("task") not in (None, "", track.task):
            continue
        # doctor.json may be from before its advice was taken.
        present = {
            key: track.run.config.get(key.removeprefix(f"stages.{stage}."), ...) for key in fix
        }
        is_applied = is_own and fix and present == fix
        yield Concern(
            "info" if is_applied else severity if severity in _SEVERITIES else "warning",
            "Doctor" if is_own else f"Doctor, on the stage {stage}",
            str(finding.get("message") or finding.get("kind")),
            "This run already has the settings that it suggests." if is_applied else "",
            "" if is_applied else as_flags(fix),
            evidence,
        )


def _observations(track: Track) -> Iterator[Concern]:
    """Yields what casts doubt on the scores, in runs with or without alarms."""

    def values(name: str) -> list[float]:
        return list(track.metrics.get(name, {}).values())

    if (repeated := values("eval/repetition")) and repeated[-1] > repeated[0] + _REPETITION_RISE:
        yield Concern(
            "warning",
            "Repetition",
            f"Repeated tokens rose from {repeated[0]:.0%} to {repeated[-1]:.0%} of held-out "
            "responses. Loops lower the KL too, so read some responses before you trust it.",
        )
    for name, steps in track.not_finite.items():
        if name.startswith("eval/") and not track.ends_not_finite(name):
            yield Concern("warning", "Not finite", describe_not_finite(name, steps))
    if (skipped := values("train/skipped_updates")) and skipped[-1]:
        yield Concern(
            "warning" if skipped[-1] >= 0.1 * track.run.step else "info",
            "Skipped updates",
            f"The run skipped {wording.counted(int(skipped[-1]), 'update')}, for a gradient that "
            "was not finite or for lack of unmasked tokens.",
        )
    cut, stopped = (
        statistics.fmean(values(f"rollout/{name}")[-_RECENT_STEPS:] or [0])
        for name in ("truncated", "stopped_loops")
    )
    if (share := cut - stopped) > _MOSTLY_TRUNCATED:
        caps = values("rollout/cap")
        cap = f"the growing cap, now {caps[-1]:.0f} tokens" if caps else "rollout.max_new_tokens"
        yield Concern(
            "info",
            "Length cap",
            f"{share:.0%} of recent responses were cut at {cap}, so the student trains on "
            "few endings.",
        )
