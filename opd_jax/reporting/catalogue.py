"""The metrics that the page shows unfolded, with what to look for in each."""

from typing import NamedTuple


class Entry(NamedTuple):
    title: str
    reading: str = ""
    is_share: bool = False


GROUPS = {
    "Training": {
        "train/loss": Entry("Loss", "On each step's own prompts. Loops lower it too."),
        "train/grad_norm": Entry("Gradient norm", "Before clipping. Spikes mean instability."),
        "rollout/entropy": Entry("Entropy", "Nats a token. A fall towards 0 is a collapse."),
        "rollout/length": Entry("Response length", "Tokens. Sudden growth often means loops."),
        "rollout/truncated": Entry("Cut at the length cap", "Share of responses.", True),
        "rollout/accuracy": Entry("Accuracy in training", "On each step's own prompts.", True),
        "rollout/reward": Entry("Reward", "Mean over the step's responses."),
        "rollout/tied_groups": Entry("Tied groups", "Equal rewards give no gradient.", True),
        "episodes/success": Entry("Success in training", "Share of episodes.", True),
        "episodes/invalid_actions": Entry("Invalid actions", "Share of turns.", True),
    },
    "The teacher's signal": {
        "signal/negative_reward": Entry(
            "Negative rewards", "Sampled tokens that the teacher finds less likely.", True
        ),
        "signal/log_ratio": Entry("Mean gap", "log p - log q of the sampled tokens."),
        "signal/forbidden": Entry("Forbidden tokens", "Those that the teacher all but rules out."),
        "signal/overlap": Entry("Top-K overlap", "It rises in runs that work.", True),
        "signal/student_mass_on_support": Entry(
            "Student's mass on the support", "A top-K loss cannot see what leaves it.", True
        ),
        "signal/entropy_gap": Entry("Entropy gap", "It narrows in runs that work."),
        "signal/repetition": Entry("Repetition", "Tokens that end a 3-gram seen before.", True),
        "signal/teacher_prob_in_loops": Entry(
            "Teacher's probability in loops", "If it is high, the teacher rewards them.", True
        ),
        "signal/hedging": Entry("Hedging words", "Per 1,000 tokens. Their loss ends reflection."),
    },
}
