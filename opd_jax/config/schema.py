"""Every setting, with its type, default and allowed range. docs/configuration.md explains them."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple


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


@dataclasses.dataclass(frozen=True)
class Model:
    model: str = ""
    system_prompt: str = ""
    template_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Precision:
    compute: Literal["auto", "float32", "bfloat16"] = "auto"


@dataclasses.dataclass(frozen=True)
class Data:
    source: str = ""
    template: str = ""
    holdout: CountOrZero = 16
    max_prompt_tokens: Count = 2048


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

    @property
    def rows(self) -> int:
        return self.prompts * self.group_size

    @property
    def loss_temperature(self) -> float:
        """What divides both models' logits in the loss. Greedy decoding leaves them alone."""
        return self.temperature or 1.0


@dataclasses.dataclass(frozen=True)
class Objective:
    name: Literal["topk"] = "topk"
    k: SupportSize = 32
    reduction: Literal["token", "sequence"] = "token"


@dataclasses.dataclass(frozen=True)
class Mask:
    strings: tuple[str, ...] = ()
    tokens: tuple[str | int, ...] = ()
    stop: Literal["keep", "mask"] = "keep"


@dataclasses.dataclass(frozen=True)
class Train:
    updates_per_rollout: Count = 1
    microbatch_tokens: Count = 512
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


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    every: CountOrZero = 50
    every_minutes: NonNegative = 30.0
    keep: Count = 2


@dataclasses.dataclass(frozen=True)
class Eval:
    every: CountOrZero = 20
    samples: Count = 1
    show: CountOrZero = 0


@dataclasses.dataclass(frozen=True)
class Log:
    rollouts_every: CountOrZero = 10
    tensorboard: bool = True


@dataclasses.dataclass(frozen=True)
class Export:
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: CountOrZero = 0
    steps: Count = 400
    origin: str = ""
    student: Model = dataclasses.field(default_factory=Model)
    teacher: Model = dataclasses.field(default_factory=Model)
    precision: Precision = Precision()
    data: Data = Data()
    rollout: Sampling = Sampling()
    objective: Objective = Objective()
    mask: Mask = Mask()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    mesh: Mesh = Mesh()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()
    export: Export = Export()

    @property
    def holdout(self) -> int:
        """How many problems are kept out of training."""
        return self.data.holdout if self.eval.every else 0
