"""This defines every setting, with its type, range, default and description.

`make docs` writes docs/settings.md from these. A description is Markdown, with links from docs/.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

DEFAULT_CONFIG = "configs/demo.py"
# How a saved config names a user's own function, which it cannot hold.
CUSTOM = "custom:"
OBJECTIVES = (
    "topk",
    "topk_raw",
    "topk_stop_grad",
    "topk_tail_bucket",
    "topk_tail_sampled",
    "topk_tail_unbiased",
    "topk_forward_kl",
    "topk_jsd",
    "sampled",
    "reverse_kl",
    "forward_kl",
    "jsd",
)
OBJECTIVES_WITHOUT_TEACHER = ("sft", "grpo")
OPTIMIZERS = ("adamw", "muon", "adafactor")
ALARMS = (
    *("entropy_collapse", "length_explosion", "loops", "mass_leaving_support"),
    *("falling_overlap", "vanishing_hedging", "gradient_spikes"),
)
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
REWRITE_TEMPLATE = (
    "{problem}\n\nHere is a draft of a response, which may contain mistakes:\n\n{draft}\n\n"
    "Write the response again from the start. Keep what is right and correct what is wrong. "
    "Do not mention the draft."
)


class Range(NamedTuple):
    allows: Callable[[Any], bool]
    description: str


Count = Annotated[int, Range(lambda n: 1 <= n < 2**31, "at least 1, and below 2**31")]
CountOrZero = Annotated[int, Range(lambda n: 0 <= n < 2**31, "0 or more, and below 2**31")]
AxisSize = Annotated[int, Range(lambda n: n >= 1 or n == -1, "at least 1, or -1 for the rest")]
SupportSize = Annotated[int, Range(lambda n: n >= 2, "at least 2 (one token has no gradient)")]
NonNegative = Annotated[float, Range(lambda x: x >= 0, "0 or more")]
Positive = Annotated[float, Range(lambda x: x > 0, "above 0")]
Share = Annotated[float, Range(lambda x: 0 < x <= 1, "above 0 and at most 1")]
Decay = Annotated[float, Range(lambda x: 0 <= x < 1, "0 or more and below 1")]
Fraction = Annotated[float, Range(lambda x: 0 <= x <= 1, "from 0 to 1")]


def _is_custom(value: Any) -> bool:
    return callable(value) or (isinstance(value, str) and value.startswith(CUSTOM))


Grader = Annotated[
    Any, Range(lambda f: f is None or _is_custom(f), "None, or a function of one opd_jax.Attempt")
]
Hook = Annotated[
    Any, Range(lambda f: f is None or _is_custom(f), "None, or a function of one opd_jax.Group")
]
EnvironmentName = Annotated[
    Any,
    Range(
        lambda name: isinstance(name, str | type),
        "alfworld, webshop, package.module:Class, file.py:Class, or a class",
    ),
]
OptimizerName = Annotated[
    Any,
    Range(
        lambda name: name in OPTIMIZERS or _is_custom(name),
        f"one of: {', '.join(OPTIMIZERS)}; or a function from a learning rate to an optax "
        "transformation",
    ),
]
ObjectiveName = Annotated[
    Any,
    Range(
        lambda name: name in OBJECTIVES + OBJECTIVES_WITHOUT_TEACHER or _is_custom(name),
        f"one of: {', '.join(OBJECTIVES + OBJECTIVES_WITHOUT_TEACHER)}; "
        "or a function made with opd_jax.objective",
    ),
]


@dataclasses.dataclass(frozen=True)
class Model:
    model: str = ""
    """A hub name, or a Hugging Face folder on a disk or in a bucket."""
    system_prompt: str = ""
    """Replaces the data's system message. Empty leaves it to the data and the template."""
    template_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Passed to the chat template: `enable_thinking`, `tools`."""
    strip_think: bool = False
    """Removes a `<think>` with which the chat template ends a prompt."""


@dataclasses.dataclass(frozen=True)
class Teacher(Model):
    weights: Literal["own", "initial", "live", "ema"] = "own"
    """`own` is `teacher.model`'s. The others are [the student's](methods.md#self-distillation)."""
    ema_decay: Decay = 0.99
    """What the average keeps of itself at each step."""
    template: str = ""
    """Wraps the last user message for the teacher alone: `{problem}`, and `{privileged}` or a
    column's name for what `data.privileged_key` lists."""


@dataclasses.dataclass(frozen=True)
class Reference:
    model: str = ""
    """A hub name or a folder, with the student's vocabulary. Empty is the student as it began."""
    prompt: Literal["student", "teacher"] = "student"
    """Whose prompt it reads, in that model's chat template."""


@dataclasses.dataclass(frozen=True)
class Data:
    source: str = ""
    """A file, a folder, a glob, or [another source](data.md#sources) of problems. Several have
    commas between them."""
    template: str = ""
    """Wraps the problem's text, which replaces `{problem}`. `{NAME}` is [any column of the
    row](data.md#instructions-and-templates). Other braces stay."""
    holdout: CountOrZero = 16
    """Prompts [kept out of training](data.md#what-never-trains) for `eval/kl`. None when
    `eval.every` is 0."""
    holdout_seed: CountOrZero = 0
    """Chooses the held-out prompts, so that runs that differ in `seed` share them."""
    max_prompt_tokens: Count = 2048
    """A prompt that is longer in either model's template, or longer than that model's context, is
    skipped and counted."""
    prompt_key: str = ""
    """The prompt's column, if it is not one of the usual ones. A dot reaches inside:
    `task.text`."""
    answer_key: str = ""
    """The reference answer's column, if it is not one of the usual ones."""
    every_turn: bool = False
    """Every assistant turn of a conversation becomes a problem."""
    strip_instruction: bool = False
    """Removes a well-known instruction that the data set put around its problems."""
    strip_texts: tuple[str, ...] = ()
    """Other texts to remove from the start or the end of a problem: `('Be brief.',)`."""
    english_only: bool = False
    """Skips problems with letters of a script other than Latin or Greek. It does not tell French
    from English."""
    drop_duplicates: bool = False
    """Keeps only the first row of each prompt, with its answer; where responses are read, of each
    prompt and response."""
    skip_broken_rows: bool = False
    """Counts and skips broken rows, where otherwise the first stops the run."""
    privileged_key: str = ""
    """The column of [text that only the teacher reads](data.md#responses-and-privileged-text), or
    several with commas between them."""
    response_key: str = ""
    """The response's column, if it is not one of the usual ones: `solution`."""
    ignore_columns: tuple[str, ...] = ()
    """Columns to [keep out of the prompt](data.md#other-parts-of-the-prompt): `('context',)`."""

    @property
    def privileged_columns(self) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, self.privileged_key.split(","))))


@dataclasses.dataclass(frozen=True)
class Lora:
    rank: CountOrZero = 0
    """The rank of [the adapters](methods.md#lora). 0 is full fine-tuning."""
    alpha: Positive = 32.0
    """The adapters are scaled by this over the rank."""
    targets: tuple[str, ...] = LORA_TARGETS
    """The projections that get adapters. The default has all that can. [Other
    layers](models.md#adapters) follow these names."""


@dataclasses.dataclass(frozen=True)
class Router:
    balance: NonNegative = 0.0
    """The weight of [a loss that spreads tokens evenly](models.md#mixtures-of-experts) over the
    experts. Above 0, it costs one more forward pass of the student."""
    frozen: bool = False
    """The routers' weights stay as they are."""


@dataclasses.dataclass(frozen=True)
class WriterNeeds:
    """It says what a choice of `responses.writer` asks of the other settings."""

    # Whether the teacher samples.
    teacher: bool = False
    # Whether the student sampled the rows, which keep the log-probabilities that it did so with.
    on_policy: bool = False
    # Its own templates among the keys of `responses`, each with the places that it must have.
    templates: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)


WRITERS = {
    "student": WriterNeeds(on_policy=True),
    "teacher": WriterNeeds(teacher=True),
    "data": WriterNeeds(),
    "rewrite": WriterNeeds(teacher=True, templates={"rewrite_template": ("problem", "draft")}),
}
WRITER_TEMPLATES = {
    key: places for needs in WRITERS.values() for key, places in needs.templates.items()
}


@dataclasses.dataclass(frozen=True)
class Responses:
    writer: Literal["student", "teacher", "data", "rewrite"] = "student"
    """[Whose responses](methods.md#other-writers) are trained on."""
    student_share: Fraction = 0.0
    """With another writer, the share of steps that the student writes."""
    rewrite_template: str = REWRITE_TEMPLATE
    """[TRD's prompt](methods.md#trd), with `{problem}` and `{draft}`."""
    hook: Hook = None
    """[A function](extending.md#a-hook-between-sampling-and-scoring) that sees each group's graded
    responses, and gives each a context for the teacher and a weight."""
    max_context_tokens: CountOrZero = 0
    """The room for such a context. A longer one loses its end. 0 is `rollout.max_new_tokens` and
    256 more."""

    @property
    def writers(self) -> list[str]:
        """Returns those that write some of the steps, the student last."""
        share = self.student_share
        return list(dict.fromkeys([self.writer] * (share < 1) + ["student"] * (share > 0)))


@dataclasses.dataclass(frozen=True)
class Precision:
    compute: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on TPUs and on GPUs that have it. Trained weights and the loss are always
    float32."""
    int8_teacher: bool = False
    """`train` and `doctor` hold the teacher's projections [in int8](performance.md#int8)."""
    int8_cache: bool = False
    """In a training step, the student samples with its keys and values in int8."""


@dataclasses.dataclass(frozen=True)
class Sampling:
    prompts: Count = 16
    """Prompts a step."""
    group_size: Count = 8
    """Responses a prompt."""
    max_new_tokens: Count = 1024
    """The cap. A response that reaches it gets no stop token."""
    temperature: NonNegative = 1.0
    """By default it also divides both models' logits in the loss. 0 is greedy, and leaves the loss
    at 1."""
    top_p: Share = 0.9
    """Shapes sampling only. Applied after `top_k`."""
    top_k: CountOrZero = 0
    """Samples among so many of the likeliest tokens. 0 is off."""
    slots: CountOrZero = 0
    """Responses that decode at once. 0 is all, or [as many as fit](accelerators.md#the-layout).
    Changes memory, not the result."""
    ignore_stop: bool = False
    """Every response runs to the cap. For benchmarks."""
    tensor: CountOrZero = 0
    """Decoding's own tensor degree, which divides `mesh.fsdp` x `mesh.tensor`. 0 has one chosen."""
    cache_share: Fraction = 0.0
    """The slots [share a KV cache](performance.md#decoding) that holds this much of what they would
    need if all ran to the cap. 0 is all of it, or as much as fits. Changes memory and
    speed, not the result."""
    draft_tokens: Annotated[int, Range(lambda n: 0 <= n <= 31, "from 0 to 31")] = 0
    """The most tokens that idle slots [check ahead](performance.md#drafting) for one response. 0 is
    off. Changes speed, not the result."""
    max_age: CountOrZero = 0
    """How many later steps a response may [run on into](performance.md#carrying-over). 0 waits for
    every response. Above 0, the slots, their cache and drafts also decide which step trains one."""
    stop_loops: bool = False
    """A training step ends a response that is [caught in a loop](performance.md#stopping-loops), as
    truncated."""
    initial_max_new_tokens: CountOrZero = 0
    """The first step's cap, which [grows](performance.md#a-cap-that-grows) evenly to
    `max_new_tokens`. 0 is off."""
    grow_steps: CountOrZero = 0
    """The step at which that cap reaches `max_new_tokens`."""

    def cap(self, step: int) -> int:
        """Returns the cap of a training step, counted from 1."""
        last = self.max_new_tokens
        if not 1 <= step < self.grow_steps:
            return last
        first = min(self.initial_max_new_tokens, last)
        return first + (last - first) * (step - 1) // (self.grow_steps - 1)

    @property
    def rows(self) -> int:
        return self.prompts * self.group_size

    @property
    def loss_temperature(self) -> float:
        """Returns the default for both models' logits in the loss.

        Greedy decoding leaves them alone.
        """
        return self.temperature or 1.0


@dataclasses.dataclass(frozen=True)
class Environment:
    name: EnvironmentName = ""
    """Trains [an agent](agents.md), with no `data.source`."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """Keyword arguments for [the class](agents.md)."""
    max_turns: Count = 30
    """The most actions in an episode."""
    history: CountOrZero = 2
    """Past observations and actions in a prompt."""
    workers: CountOrZero = 0
    """Processes on each host that step environments. 0 is one a core, and at most 32."""
    timeout_seconds: Positive = 60.0
    """The time that one reset or one step may take."""
    eval_options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """Laid over `options` for evaluation, such as another `split`. A built-in environment takes
    its test split unless this names one."""
    eval_games: CountOrZero = 128
    """Games that an evaluation plays, `eval.samples` times each. 0 is none."""


@dataclasses.dataclass(frozen=True)
class Objective:
    name: ObjectiveName = "reverse_kl"
    """A [built-in objective](objectives.md), or [a function of your
    own](extending.md#your-own-objective)."""
    k: SupportSize = 32
    """The size of the support, for the `topk*` objectives and for the signals."""
    reduction: Literal["token", "sequence", "sum"] = "token"
    """How positions' losses become [an update's](objectives.md#from-positions-to-an-update)."""
    support: Literal["teacher", "student", "intersection", "union"] = "teacher"
    """Whose top K make the support."""
    add_sampled: bool = False
    """Adds the sampled token to the support."""
    gamma: Fraction = 0.0
    """The discount of `sampled`'s return-to-go."""
    student_temperature: NonNegative = 0.0
    """Divides the student's logits in the loss. 0 follows `rollout.temperature`."""
    teacher_temperature: NonNegative = 0.0
    """Divides the teacher's logits in the loss. 0 follows `rollout.temperature`."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """Keyword arguments of the objective: `objective.options.beta=0.1` for `jsd`."""
    weight: Positive = 1.0
    """The objective's factor in the loss."""
    reward_weight: NonNegative = 0.0
    """Adds [`grpo`](methods.md#rewards) with this factor."""
    reward_options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """The added `grpo` term's `clip` and `dual_clip`."""
    anchor_share: Fraction = 0.0
    """The share of each response's positions with [an anchored
    target](methods.md#the-anchored-target). 0 is off."""
    anchor_temperature: Positive = 1.0
    """The anchored target's τ."""
    clip_advantage: NonNegative = 0.0
    """[Limits](objectives.md#clipping) the sampled token's log-ratio to plus or minus this. 0 is
    off."""
    clip_loss: NonNegative = 0.0
    """A position whose loss is beyond plus or minus this counts as that much, and has no gradient.
    0 is off."""
    importance: Literal["off", "clip", "mask"] = "off"
    """[Weights each position](objectives.md#the-importance-weight) by the trainer's probability of
    its token over the sampler's. Outside the range below, `clip` uses the nearest end and `mask`
    uses 0."""
    importance_min: Fraction = 0.2
    """The lower end of that range."""
    importance_max: Annotated[float, Range(lambda x: x >= 1, "1 or more")] = 5.0
    """The upper end."""


@dataclasses.dataclass(frozen=True)
class Mask:
    strings: tuple[str, ...] = ()
    """Text whose tokens get no loss, 256 bytes in all at most."""
    tokens: tuple[str | int, ...] = ()
    """Tokens, by text or by id, that get no loss."""
    stop: Literal["auto", "keep", "mask", "merge"] = "auto"
    """`mask` gives stop tokens no loss, and `merge` makes them one event. `auto` merges them if the
    two models' differ, and otherwise keeps them."""
    first_only: bool = False
    """Masks each of `mask.tokens` at its first occurrence in a response only."""
    top_entropy: Share = 1.0
    """The share of each response that trains: its positions of highest entropy."""


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    match: Literal["auto", "ids", "text", "bytes"] = "auto"
    """[How the two models' tokens correspond](models.md#different-vocabularies)."""


@dataclasses.dataclass(frozen=True)
class Train:
    updates_per_rollout: Count = 1
    """Optimiser updates in a step. Must divide the step's responses."""
    microbatch_tokens: CountOrZero = 0
    """Response positions in [one device's pack](performance.md#packs). A longer response
    gets a larger pack. 0 is 512 on a CPU and 8,192 elsewhere, or as many as fit. Changes memory,
    not the result."""
    remat: bool = False
    """Keeps only each layer's input for the backward pass, at the cost of a second forward pass."""


@dataclasses.dataclass(frozen=True)
class Optimizer:
    name: OptimizerName = "adamw"
    """`adamw`, `muon`, `adafactor`, or [a function](extending.md#optimisers) from a learning rate
    to an optax transformation."""
    learning_rate: NonNegative = 2e-6
    """The peak rate."""
    warmup_steps: CountOrZero = 0
    """Step s has s / `warmup_steps` of the rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` would reach 0 one step after the last."""
    weight_decay: NonNegative = 0.01
    """On every trained weight, as in PyTorch. An optimiser of your own sets its own."""
    clip_norm: NonNegative = 1.0
    """The largest global norm of a gradient. 0 is off."""
    beta1: Decay = 0.9
    """The decay of Adam's first moment, and Muon's momentum."""
    beta2: Decay = 0.999
    """The decay of Adam's second moment."""
    epsilon: Positive = 1e-8
    """Added to the root of the second moment."""


@dataclasses.dataclass(frozen=True)
class Mesh:
    data: AxisSize = 1
    """Replicas. One of the three axes may be -1: all remaining devices. With all three at their
    defaults, [the mesh is chosen](accelerators.md#the-layout)."""
    fsdp: AxisSize = -1
    """Splits rows, weights and optimiser state."""
    tensor: AxisSize = 1
    """Splits heads, the MLP and the vocabulary."""
    check_memory: bool = True
    """Refuses a run whose lower bound on memory exceeds the device's, before any weights are
    downloaded. On a CPU, also checks the compiled step."""
    attention: Literal["auto", "plain", "splash"] = "auto"
    """[The device's own kernels](accelerators.md#kernels). `plain` is XLA alone; `splash` forces
    the TPU's, interpreted on other devices."""
    offload_teachers: bool = False
    """With several teachers, the idle ones wait in host memory."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    every: CountOrZero = 50
    """Steps between checkpoints. 0 is off. The last step is always saved, and so is one that scores
    `eval.sources`."""
    every_minutes: NonNegative = 30.0
    """Minutes between checkpoints, if they pass before the steps do. 0 is off."""
    keep: Count = 2
    """How many of the latest checkpoints stay."""
    best: str = ""
    """A metric, such as `eval/mean/pass@1`. [Keeps and exports](evaluation.md#the-best-checkpoint)
    the student at its best value."""
    grace_seconds: NonNegative = 25.0
    """After SIGTERM, how long to wait for the running step, so as to save it."""


@dataclasses.dataclass(frozen=True)
class Eval:
    every: CountOrZero = 20
    """Steps between evaluations, which also run before and after training. 0 holds no prompts
    out and plays no games, and scores `eval.sources` after the last step only."""
    samples: Count = 1
    """Responses a problem, held-out ones too."""
    show: CountOrZero = 0
    """Held-out prompts whose responses before and after are printed at the end."""
    sources: str = ""
    """[Sources](data.md#sources) to score, with commas between them."""
    grader: Grader = None
    """[A function of your own](evaluation.md#your-own-grader), for training's rollouts too."""
    grade_seconds: Positive = 5.0
    """The time that grading one answer may take."""
    per_source: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """One source's own `samples`, or its own of any `eval.*` key below:
    `eval.per_source.aime25.samples=32`."""
    max_problems: CountOrZero = 0
    """Scores the first so many of each source. 0 is all."""
    template: str = ""
    """Empty follows `data.template`; `{problem}` is none."""
    prompt_key: str = ""
    """As `data.prompt_key`."""
    answer_key: str = ""
    """As `data.answer_key`."""
    ignore_columns: tuple[str, ...] = ()
    """As `data.ignore_columns`, which applies too."""
    strip_instruction: bool | None = None
    """As `data.strip_instruction`. None: if a template adds text."""
    drop_duplicates: bool = False
    """As `data.drop_duplicates`. A repeated problem would make the intervals too narrow."""
    grade: bool | None = None
    """False gives `kl` in place of accuracy. None grades unless most references are prose (over 12
    words) and there is no `eval.grader`."""
    max_prompt_tokens: Count | None = None
    """Longer problems are left out, and counted. None follows `data.max_prompt_tokens`."""
    max_new_tokens: Count | None = None
    """None follows `rollout.max_new_tokens`."""
    temperature: NonNegative | None = None
    """None follows `rollout.temperature`. 0 is greedy."""
    top_p: Share | None = None
    """None follows `rollout.top_p`."""
    top_k: CountOrZero | None = None
    """None follows `rollout.top_k`."""
    batch_size: CountOrZero = 0
    """Responses that decode at once. 0 is as in a training step. Changes memory and speed, not the
    result."""
    teacher: bool = False
    """The teacher answers the graded sources and plays the games, once, for [gap
    recovery](evaluation.md#gap-recovery)."""
    allow_training: bool = False
    """Lets training have a source's problems and evaluation's games, which are otherwise [left
    out](data.md#what-never-trains). The scores then flatter the student."""


@dataclasses.dataclass(frozen=True)
class Log:
    rollouts_every: CountOrZero = 10
    """Steps between saved rollouts. 0 is never."""
    tensorboard: bool = True
    """Writes TensorBoard's events, through CLU."""
    accuracy: bool = True
    """Grades the training rollouts that have a reference."""
    signals: bool = True
    """Logs [the signals](diagnosis.md#signals)."""
    wandb_project: str = ""
    """Also logs to this project of [Weights & Biases](runs.md#weights--biases). Empty is off."""
    wandb_entity: str = ""
    """The project's team or user. Empty leaves it to W&B."""


@dataclasses.dataclass(frozen=True)
class Alarms:
    enabled: bool = True
    """Warns of [failing training](diagnosis.md#alarms)."""
    ignore: Annotated[
        tuple[str, ...],
        Range(lambda kinds: set(kinds) <= set(ALARMS), f"some of: {', '.join(ALARMS)}"),
    ] = ()
    """Kinds of alarm to leave out."""
    stop: bool = False
    """An alarm saves a checkpoint and [ends the run](diagnosis.md#stopping)."""
    max_sampler_gap: NonNegative = 0.0
    """In nats a token. A run whose sampler and trainer [disagree by
    more](diagnosis.md#a-sampler-that-disagrees) ends, whatever the other keys here say. 0 is what
    rounding explains."""


@dataclasses.dataclass(frozen=True)
class Profile:
    steps: CountOrZero = 0
    """Writes [a profiler's trace](accelerators.md#profiling) of this many steps."""


@dataclasses.dataclass(frozen=True)
class Export:
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Sixteen bits can round away a small learning rate's changes."""


@dataclasses.dataclass(frozen=True)
class Write:
    max_problems: CountOrZero = 0
    """Answers only the first so many problems. 0 is all."""
    drop_wrong: bool = True
    """Drops responses that the grader does not accept."""
    drop_unfinished: bool = True
    """Drops responses that were cut off. One that is kept is trained on as if it ended there."""
    max_looping: Fraction = 0.3
    """The largest share of a response that may be a loop. 1 keeps all."""
    max_per_problem: CountOrZero = 0
    """Keeps so many good responses to a problem, those of highest reward first. 0 is all."""


@dataclasses.dataclass(frozen=True)
class Doctor:
    problems: Count = 32
    """Training problems that [`doctor`](diagnosis.md#doctor) samples. In an environment,
    episodes, and at most a step's."""
    samples: Count = 2
    """Responses a problem from each model. With a reward it takes `rollout.group_size`, and with
    greedy decoding 1."""
    max_new_tokens: CountOrZero = 0
    """A lower cap, for a quicker check. 0 follows `rollout.max_new_tokens`."""
    turns: Count = 3
    """Turns of each episode."""
    prefixes: bool = True
    """Has the teacher continue the student's responses, which takes three more rounds of
    sampling."""
    static_only: bool = False
    """Runs only the checks that need no weights."""


@dataclasses.dataclass(frozen=True)
class TaskKeys:
    """These are the keys of `tasks.NAME`.

    A task keeps only those that it sets, and inherits the rest.
    """

    weight: Positive = 1.0
    """The task's share of the steps, or with `mix_tasks` of each step, is in proportion to this."""
    data: Data = dataclasses.field(default_factory=Data)
    environment: Environment = dataclasses.field(default_factory=Environment)
    teacher: Teacher = dataclasses.field(default_factory=Teacher)
    reference: Reference = Reference()
    rollout: Sampling = Sampling()
    objective: Objective = dataclasses.field(default_factory=Objective)
    mask: Mask = Mask()
    vocabulary: Vocabulary = Vocabulary()
    train: Train = Train()
    eval: Eval = dataclasses.field(default_factory=Eval)
    responses: Responses = Responses()


@dataclasses.dataclass(frozen=True)
class StageKeys:
    """These are the keys that `stages.NAME` has beside those of `Settings`."""

    order: float | None = None
    """Required. The lowest number runs first."""
    command: Literal["train", "write"] = "train"
    """What the stage runs."""


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: CountOrZero = 0
    """Decides the data order, the sampling and new adapters."""
    steps: Count = 400
    """A step is one rollout and its updates."""
    origin: str = ""
    """Set by `load_config`: the file and preset. It names the default workdir."""
    fork_from: str = ""
    """`WORKDIR` or `WORKDIR:STEP`. A new run [goes on from there](runs.md#forking-a-run), with its
    weights, optimiser state and place in the data."""
    student: Model = dataclasses.field(default_factory=Model)
    """The model that learns. [Models](models.md) says what loads."""
    teacher: Teacher = dataclasses.field(default_factory=Teacher)
    """The model that scores the responses. It also has the keys of [`student`](#student), such as
    `teacher.model`."""
    reference: Reference = Reference()
    """A second frozen model, for [objectives that need one](extending.md#a-reference-model)."""
    precision: Precision = Precision()
    """The dtype that both models compute in."""
    data: Data = dataclasses.field(default_factory=Data)
    """The training problems. [Data](data.md) has the formats."""
    rollout: Sampling = Sampling()
    """How a step's responses are sampled."""
    objective: Objective = dataclasses.field(default_factory=Objective)
    """The loss."""
    mask: Mask = Mask()
    """[Positions that get no loss](objectives.md#masking)."""
    train: Train = Train()
    """How a rollout is split into updates and micro-batches."""
    optimizer: Optimizer = Optimizer()
    """The optimiser and its schedule."""
    mesh: Mesh = Mesh()
    """How arrays are laid out on the devices."""
    checkpoint: Checkpoint = Checkpoint()
    """When [checkpoints](runs.md#checkpoints) are saved."""
    eval: Eval = dataclasses.field(default_factory=Eval)
    """[Evaluation](evaluation.md), in training and by `opd eval`."""
    log: Log = Log()
    """What a run records in [its workdir](runs.md)."""
    export: Export = Export()
    """The student's Hugging Face folder."""
    vocabulary: Vocabulary = Vocabulary()
    """For models whose tokenizers differ."""
    profile: Profile = Profile()
    """For finding where a step's time goes."""
    environment: Environment = dataclasses.field(default_factory=Environment)
    """[An environment](agents.md) in place of data."""
    # By name, the keys of `TaskKeys` that each sets. `validation.by_task` turns them into settings.
    tasks: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """[Several tasks](methods.md#several-tasks), each with its own keys:
    `tasks.math.teacher.model`."""
    mix_tasks: bool = False
    """Every step [holds rows of all tasks](methods.md#mixing-tasks-in-one-step), where otherwise
    they take turns."""
    lora: Lora = Lora()
    """Adapters in place of full fine-tuning."""
    router: Router = Router()
    """For a student that is a mixture of experts."""
    responses: Responses = Responses()
    """Who writes the responses, and what happens to them before they are scored."""
    # By name, the keys that each sets. `stages.resolve` turns them into plain configs.
    stages: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """[Several runs in turn](methods.md#stages). Each can set any other key:
    `stages.distil.steps`."""
    write: Write = dataclasses.field(default_factory=Write)
    """[Teacher-written data](data.md#teacher-written-data), from `opd write`."""
    doctor: Doctor = dataclasses.field(default_factory=Doctor)
    """How much `opd doctor` samples."""
    alarms: Alarms = Alarms()
    """Warnings while a run trains."""

    @property
    def holdout(self) -> int:
        """Returns how many problems are kept out of training."""
        return self.data.holdout if self.eval.every and not self.environment.name else 0

    @property
    def most_rows(self) -> int:
        """A step trains on at most so many rows: its responses, or its episodes' turns."""
        return self.rollout.rows * (self.environment.max_turns if self.environment.name else 1)

    @property
    def student_temperature(self) -> float:
        return self.objective.student_temperature or self.rollout.loss_temperature

    @property
    def teacher_temperature(self) -> float:
        return self.objective.teacher_temperature or self.rollout.loss_temperature

    def as_plain_data(self) -> dict[str, Any]:
        """Returns nested dictionaries, with a user's own functions by name."""
        return plain(self, lambda function: CUSTOM + getattr(function, "__name__", "function"))


def plain(value: Any, of_function: Callable[[Any], Any] = lambda function: function) -> Any:
    """Returns a copy as nested dictionaries.

    Unlike `asdict`, it neither copies a user's own callable object nor takes it apart.
    """
    if callable(value):
        return of_function(value)
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: plain(item, of_function) for key, item in value.items()}
    return value
