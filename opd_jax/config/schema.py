"""Every setting, with its type, default and allowed range. docs/configuration.md explains them."""

import dataclasses
from typing import Annotated, Any, Literal

from opd_jax.config.data import Data
from opd_jax.config.doctor import Doctor
from opd_jax.config.ranges import (
    AxisSize,
    Count,
    CountOrZero,
    Decay,
    Fraction,
    NonNegative,
    Positive,
    Share,
    SupportSize,
)
from opd_jax.config.ranges import Range as Range
from opd_jax.config.write import Write

# How a saved config names a user's own function, which it cannot hold.
CUSTOM = "custom:"
OBJECTIVES = (
    "topk",
    "topk_raw",
    "topk_stop_grad",
    "topk_tail_bucket",
    "topk_tail_sampled",
    "topk_tail_unbiased",
    "sampled",
    "reverse_kl",
    "forward_kl",
    "jsd",
)
OBJECTIVES_WITHOUT_TEACHER = ("sft", "grpo")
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


def _is_custom(value: Any) -> bool:
    return callable(value) or (isinstance(value, str) and value.startswith(CUSTOM))


Grader = Annotated[
    Any, Range(lambda f: f is None or _is_custom(f), "None, or a function of one opd_jax.Attempt")
]
EnvironmentName = Annotated[
    Any,
    Range(
        lambda name: isinstance(name, str | type),
        "alfworld, webshop, package.module:Class, file.py:Class, or a class",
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
    system_prompt: str = ""
    template_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    strip_think: bool = False


@dataclasses.dataclass(frozen=True)
class Teacher(Model):
    weights: Literal["own", "initial", "live", "ema"] = "own"
    ema_decay: Decay = 0.99
    template: str = ""


@dataclasses.dataclass(frozen=True)
class Lora:
    rank: CountOrZero = 0
    alpha: Positive = 32.0
    targets: tuple[str, ...] = LORA_TARGETS


@dataclasses.dataclass(frozen=True)
class Responses:
    writer: Literal["student", "teacher", "data", "rewrite"] = "student"
    student_share: Fraction = 0.0
    rewrite_template: str = REWRITE_TEMPLATE


@dataclasses.dataclass(frozen=True)
class Precision:
    compute: Literal["auto", "float32", "bfloat16"] = "auto"


@dataclasses.dataclass(frozen=True)
class Sampling:
    prompts: Count = 16
    group_size: Count = 8
    max_new_tokens: Count = 1024
    temperature: NonNegative = 1.0
    top_p: Share = 0.9
    top_k: CountOrZero = 0
    slots: CountOrZero = 0
    ignore_stop: bool = False
    tensor: CountOrZero = 0

    @property
    def rows(self) -> int:
        return self.prompts * self.group_size

    @property
    def loss_temperature(self) -> float:
        """The default for both models' logits in the loss. Greedy decoding leaves them alone."""
        return self.temperature or 1.0


@dataclasses.dataclass(frozen=True)
class Environment:
    name: EnvironmentName = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    max_turns: Count = 30
    history: CountOrZero = 2
    workers: CountOrZero = 0
    timeout_seconds: Positive = 60.0
    eval_options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    eval_games: CountOrZero = 128


@dataclasses.dataclass(frozen=True)
class Objective:
    name: ObjectiveName = "topk"
    k: SupportSize = 32
    reduction: Literal["token", "sequence", "sum"] = "token"
    support: Literal["teacher", "student", "intersection", "union"] = "teacher"
    add_sampled: bool = False
    gamma: Fraction = 0.0
    student_temperature: NonNegative = 0.0
    teacher_temperature: NonNegative = 0.0
    options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    weight: Positive = 1.0
    reward_weight: NonNegative = 0.0
    reward_options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    anchor_share: Fraction = 0.0
    anchor_temperature: Positive = 1.0


@dataclasses.dataclass(frozen=True)
class Mask:
    strings: tuple[str, ...] = ()
    tokens: tuple[str | int, ...] = ()
    stop: Literal["keep", "mask", "merge"] = "keep"
    first_only: bool = False
    top_entropy: Share = 1.0


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    match: Literal["auto", "ids", "text", "bytes"] = "auto"


@dataclasses.dataclass(frozen=True)
class Train:
    updates_per_rollout: Count = 1
    microbatch_tokens: CountOrZero = 0
    remat: bool = False


@dataclasses.dataclass(frozen=True)
class Optimizer:
    learning_rate: NonNegative = 2e-6
    warmup_steps: CountOrZero = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    weight_decay: NonNegative = 0.01
    clip_norm: NonNegative = 1.0
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    epsilon: Positive = 1e-8


@dataclasses.dataclass(frozen=True)
class Mesh:
    data: AxisSize = 1
    fsdp: AxisSize = -1
    tensor: AxisSize = 1
    check_memory: bool = True
    attention: Literal["auto", "plain", "splash"] = "auto"
    offload_teachers: bool = False


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    every: CountOrZero = 50
    every_minutes: NonNegative = 30.0
    keep: Count = 2
    best: str = ""
    grace_seconds: NonNegative = 25.0


@dataclasses.dataclass(frozen=True)
class Eval:
    every: CountOrZero = 20
    samples: Count = 1
    show: CountOrZero = 0
    sources: str = ""
    grader: Grader = None
    grade_seconds: Positive = 5.0
    per_source: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    # A source can have its own of `samples` and of these. None follows the training's.
    max_problems: CountOrZero = 0
    template: str = ""
    prompt_key: str = ""
    answer_key: str = ""
    strip_instruction: bool | None = None
    drop_duplicates: bool = False
    grade: bool | None = None
    max_prompt_tokens: Count | None = None
    max_new_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_p: Share | None = None
    top_k: CountOrZero | None = None
    batch_size: CountOrZero = 0
    teacher: bool = False


@dataclasses.dataclass(frozen=True)
class Log:
    rollouts_every: CountOrZero = 10
    tensorboard: bool = True
    accuracy: bool = True
    signals: bool = True
    wandb_project: str = ""
    wandb_entity: str = ""


@dataclasses.dataclass(frozen=True)
class Alarms:
    enabled: bool = True
    ignore: Annotated[
        tuple[str, ...],
        Range(lambda kinds: set(kinds) <= set(ALARMS), f"some of: {', '.join(ALARMS)}"),
    ] = ()
    stop: bool = False


@dataclasses.dataclass(frozen=True)
class Profile:
    steps: CountOrZero = 0


@dataclasses.dataclass(frozen=True)
class Export:
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"


@dataclasses.dataclass(frozen=True)
class Task:
    """The keys of `tasks.NAME`. A task keeps only those that it sets, and inherits the rest."""

    weight: Positive = 1.0
    data: Data = dataclasses.field(default_factory=Data)
    environment: Environment = dataclasses.field(default_factory=Environment)
    teacher: Teacher = dataclasses.field(default_factory=Teacher)
    rollout: Sampling = Sampling()
    mask: Mask = Mask()
    vocabulary: Vocabulary = Vocabulary()
    train: Train = Train()
    eval: Eval = dataclasses.field(default_factory=Eval)
    responses: Responses = Responses()


@dataclasses.dataclass(frozen=True)
class Stage:
    """The keys that `stages.NAME` has beside those of `Settings`."""

    order: float | None = None
    command: Literal["train", "write"] = "train"


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: CountOrZero = 0
    steps: Count = 400
    origin: str = ""
    student: Model = dataclasses.field(default_factory=Model)
    teacher: Teacher = dataclasses.field(default_factory=Teacher)
    precision: Precision = Precision()
    data: Data = dataclasses.field(default_factory=Data)
    rollout: Sampling = Sampling()
    objective: Objective = dataclasses.field(default_factory=Objective)
    mask: Mask = Mask()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    mesh: Mesh = Mesh()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = dataclasses.field(default_factory=Eval)
    log: Log = Log()
    export: Export = Export()
    vocabulary: Vocabulary = Vocabulary()
    profile: Profile = Profile()
    environment: Environment = dataclasses.field(default_factory=Environment)
    # By name, the keys of `Task` that each sets. `validation.by_task` turns them into settings.
    tasks: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    lora: Lora = Lora()
    responses: Responses = Responses()
    # By name, the keys that each sets. `stages.resolve` turns them into plain configs.
    stages: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    write: Write = dataclasses.field(default_factory=Write)
    doctor: Doctor = dataclasses.field(default_factory=Doctor)
    alarms: Alarms = Alarms()

    def __post_init__(self) -> None:
        if type(self.teacher) is Model:
            object.__setattr__(self, "teacher", Teacher(**vars(self.teacher)))

    @property
    def holdout(self) -> int:
        """How many problems are kept out of training."""
        return self.data.holdout if self.eval.every and not self.environment.name else 0

    @property
    def has_prompt_per_row(self) -> bool:
        """Whether an update's responses share no prompts."""
        return bool(self.environment.name) or self.responses.writer in ("data", "rewrite")

    @property
    def student_temperature(self) -> float:
        return self.objective.student_temperature or self.rollout.loss_temperature

    @property
    def teacher_temperature(self) -> float:
        return self.objective.teacher_temperature or self.rollout.loss_temperature

    def as_plain_data(self) -> dict[str, Any]:
        """Nested dictionaries, with a user's own functions by name."""

        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: plain(item) for key, item in value.items()}
            return CUSTOM + getattr(value, "__name__", "function") if callable(value) else value

        return plain(dataclasses.asdict(self))
