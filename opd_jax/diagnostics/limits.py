"""Every threshold of the alarms, with its reason. docs/alarms.md repeats them."""

import math

# A run's starting level is the median of so few steps, since the first updates change much.
START_STEPS = 3
# A step of 8 short responses can have half or twice the usual value, and a run has hundreds of
# steps. So a condition must hold on 8 of the last 10.
RECENT_STEPS, AGREEING_STEPS = 10, 8

# Distillation takes the student's entropy to the teacher's. Seeking modes can take it somewhat
# lower, but not to a quarter. It must also have halved, or the student was like that before.
ENTROPY_OF_TEACHER, ENTROPY_OF_START = 0.25, 0.5
# In nats. Where the teacher is this sure itself, a ratio means nothing.
LEAST_TEACHER_ENTROPY = 0.1
# With no fixed teacher to compare with: at 0.05 nats about 99 tokens in 100 are the likeliest
# one. That is no fault in a student that solves its task.
LEAST_ENTROPY, SOLVED = 0.05, 0.9

# A reasoning teacher makes responses several times longer, often up to the cap. So growth counts
# only if most responses no longer end, and the student has gained nothing by it.
LENGTH_GROWTH, TRUNCATED_BEFORE, TRUNCATED_NOW = 2.0, 0.25, 0.5
# No gain: the log-ratio to the teacher is nearly what it was at first, or twice its lowest.
GAP_OF_START, GAP_OF_LOWEST = 0.8, 2.0
# In nats a token. Below it the student agrees with the teacher, whatever the ratios.
LEAST_GAP = 0.05
# Without a fixed teacher: the reward has risen by less than this.
REWARD_GAIN = 0.05

# Tables and code repeat by nature, so repetition must also have risen, unless it is nearly all.
REPETITION_RISE, ALL_REPEATED = 0.1, 0.9


def most_repetition(length: float) -> float:
    """A half up to 64 tokens. Sound text repeats more as it grows, so each doubling adds 0.05."""
    return min(0.5 + 0.05 * math.log2(max(length, 64) / 64), 0.85)


# The student's mass on the teacher's top K, over the teacher's own. It is 1 for equal models and
# 1/e at topk_raw's minimum. A poor pair starts low, so it must also have fallen.
MASS_RATIO, MASS_FALL = 0.75, 0.2

# Overlap rises in runs that work, but moves by some points as the responses change in kind.
OVERLAP_OF_HIGHEST, OVERLAP_FALL = 0.75, 0.1

# Per 1,000 tokens: under 2, the student did not reason by checking itself to begin with.
LEAST_HEDGING, HEDGING_OF_HIGHEST = 2.0, 1 / 3
# Where a step should have fewer of these words than this, having none is chance.
LEAST_HEDGES_A_STEP = 5
# A change of accuracy counts from 10 points, and from 3.5 standard errors: it is tested often.
ACCURACY_CHANGE, ACCURACY_ERRORS = 0.1, 3.5

# Hard batches reach several times the usual norm, and clipping absorbs a lone spike. So it takes
# 3 of the last 10 steps, at 10 times the median of the 20 before them.
SPIKES, SPIKE_FACTOR, USUAL_STEPS = 3, 10.0, 20
# Below this a norm is rounding error: there was nothing to learn, and the step is left out.
LEAST_NORM = 1e-5
