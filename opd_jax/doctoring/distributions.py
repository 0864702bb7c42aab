"""These checks judge the pair by the two models' next-token distributions."""

from collections.abc import Iterator

from opd_jax.diagnostics import remedies
from opd_jax.doctoring import thresholds
from opd_jax.doctoring.case import Case
from opd_jax.doctoring.findings import Finding, listing
from opd_jax.doctoring.measuring import Measured


def is_same(compared: Measured) -> bool:
    return compared["kl"] < thresholds.SAME_KL


def is_related(compared: Measured) -> bool:
    return compared["agreement"] >= thresholds.NO_AGREEMENT


def check(case: Case, compared: Measured) -> Iterator[Finding]:
    if is_same(compared):
        yield _sameness(case, compared)
        return
    yield _agreement(case, compared)
    if "support" in case.objective.needs:
        yield _support(case, compared)
    if case.is_on_policy:
        yield _rewards(case, compared)
    yield _positions(compared["gap_by_position"])


def _sameness(case: Case, compared: Measured) -> Finding:
    lead = f"The teacher predicts what the student does: their KL is {compared['kl']:.1g} a token."
    evidence = {"kl": compared["kl"]}
    if case.task.method.informs_teacher:
        message = f"{lead} This is without the text that a step adds to the teacher's prompt."
        return Finding("nothing_to_teach", "info", message, {}, evidence)
    if case.has_rewards:
        message = f"{lead} Beside the reward, it only holds the student near its start."
        return Finding("nothing_to_teach", "info", message, {}, evidence)
    message = (
        f"{lead} There is nothing to learn. Name another teacher.model, or tell the teacher more "
        "through teacher.system_prompt or teacher.template."
    )
    return Finding("nothing_to_teach", "error", message, {}, evidence)


def _agreement(case: Case, compared: Measured) -> Finding:
    names = ("agreement", "kl", "overlap", "student_mass_on_overlap", "teacher_mass_on_overlap")
    evidence = {name: compared[name] for name in names}
    message = (
        f"The KL is {compared['kl']:.2f} nats a token. The top {case.settings.objective.k} tokens "
        f"overlap by {compared['overlap']:.0%}, and those in both hold "
        f"{compared['student_mass_on_overlap']:.0%} of the student's probability and "
        f"{compared['teacher_mass_on_overlap']:.0%} of the teacher's."
    )
    if compared["agreement"] >= thresholds.LOW_AGREEMENT:
        return Finding("overlap", "info", message, {}, evidence)
    message += (
        f" The student gives the teacher's top {thresholds.AGREEMENT_K} only "
        f"{compared['agreement']:.0%} of what it gives its own."
    )
    if not case.is_on_policy:
        message += " Training on another writer's responses is the way to close that gap."
        return Finding("incompatible_pair", "info", message, {}, evidence)
    message += (
        " It seldom writes what the teacher would, so on-policy training has little to build on. "
        "Choose a teacher of its family, or first fine-tune it on the teacher's responses, as "
        "configs/cold_start.py does."
    )
    return Finding(
        "incompatible_pair", "warning" if is_related(compared) else "error", message, {}, evidence
    )


def _support(case: Case, compared: Measured) -> Finding:
    rows = compared["mass_by_k"]
    now = next((row for row in rows if row["k"] >= case.settings.objective.k), rows[-1])

    def least(row: Measured) -> float:
        return min(row["student"], row["teacher"])

    best = next((row for row in rows if least(row) >= thresholds.WANTED_MASS), None)
    message = (
        f"At K = {now['k']} the support holds {now['student']:.0%} of the student's probability "
        f"and {now['teacher']:.0%} of the teacher's. "
    )
    wanted = f"{thresholds.WANTED_MASS:.0%} of both"
    if best:
        message += f"The smallest K that holds {wanted} is {best['k']}."
    else:
        message += f"Not even K = {rows[-1]['k']} holds {wanted}."
    evidence = {"suggested_k": best and best["k"], "mass_by_k": rows}
    objective = case.settings.objective
    is_blind = not (
        case.objective.needs & {"normalisers", "tail", "sampled", "vocabulary"}
        or objective.add_sampled
    )
    is_missing_much = least(now) < thresholds.LOW_MASS
    if is_blind and objective.support == "teacher":
        evidence["unseen_kl"] = unseen = max(0, 1 - compared["kl_on_support"] / compared["kl"])
        message += f" The KL on the support alone is {1 - unseen:.0%} of the whole."
        is_missing_much |= unseen > thresholds.UNSEEN_KL
    if not (is_blind and is_missing_much and is_related(compared)):
        return Finding("support", "info", message, {}, evidence)
    message += (
        " The objective is blind to the student's probability outside the support, so nothing "
        "pushes it down. reverse_kl compares the whole vocabulary."
    )
    fix = remedies.default_objective(case.settings)
    return Finding("support", "warning", message, fix, evidence)


def _rewards(case: Case, compared: Measured) -> Finding:
    share, rewarded = compared["negative_reward"], compared["most_rewarded"]
    message = f"The teacher finds {share:.0%} of sampled tokens less likely than the student does."
    if rewarded:
        message += (
            f" {sum(row['share'] for row in rewarded):.0%} of the positive reward goes to "
            f"{listing((row['token'] for row in rewarded), len(rewarded))}."
        )
    evidence = {"negative_reward": share, "most_rewarded": rewarded}
    needs = case.objective.needs
    if share <= thresholds.NEGATIVE_SHARE or needs & {"support", "vocabulary"}:
        return Finding("negative_rewards", "info", message, {}, evidence)
    message += (
        " This objective sees the sampled token alone, so those few tokens steer the update. "
        "reverse_kl compares distributions instead."
    )
    fix = remedies.default_objective(case.settings)
    return Finding("negative_rewards", "warning", message, fix, evidence)


def _positions(rows: list[Measured]) -> Finding:
    stretches = ", ".join(f"{r['mean_absolute']:.2f} from position {r['from']:,}" for r in rows)
    message = f"The mean absolute gap between a token's two log-probabilities is {stretches}."
    for place, row in enumerate(rows[1:], 1):
        tokens = sum(earlier["tokens"] for earlier in rows[:place])
        before = sum(earlier["mean_absolute"] * earlier["tokens"] for earlier in rows[:place])
        least = max(thresholds.LATE_GROWTH * before / tokens, thresholds.LATE_GAP)
        is_late = row["from"] >= thresholds.LATE_POSITION
        recurs = thresholds.recurs(row["responses"], rows[0]["responses"])
        if is_late and recurs and row["mean_absolute"] >= least:
            message += (
                f" Past {row['from']:,} tokens the responses have drifted from what the teacher "
                "knows, and its signal is noisier. Begin with shorter ones."
            )
            fix = {"rollout.max_new_tokens": row["from"]}
            return Finding("gap_by_position", "warning", message, fix, {"stretches": rows})
    return Finding("gap_by_position", "info", message, {}, {"stretches": rows})
