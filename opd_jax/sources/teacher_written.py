"""The teacher samples the responses, anew in every step."""

from collections.abc import Sequence

from opd_jax.data.examples import Example
from opd_jax.sources.base import Collected, Models, Sampler, Source
from opd_jax.types import Rows, Sampled


class TeacherWritten(Source):
    writer, description = "teacher", "the teacher's responses"

    def samplers(self) -> list[Sampler]:
        return [Sampler("teacher", self.sampling, self.widths[1])]

    def collect(self, models: Models, drawn: Sequence[Example]) -> Collected:
        return self.collected(drawn, *by_teacher(models, drawn, *self.samplers()))


def by_teacher(models: Models, examples: Sequence[Example], sampler: Sampler) -> Sampled:
    """Returns the teacher's responses in the student's tokens."""
    pair, (_, sampling, width) = models.pair, sampler
    rows, decoded = models.teacher([example.teacher_ids for example in examples], sampling, width)
    if not pair.tables.translation:
        return Sampled(rows._replace(logprobs_RT=None, entropy_RT=None), decoded)
    texts = [pair.teacher.chat.response_text(*response) for response in rows.responses()]
    responses = pair.student.chat.encode_responses(texts, pair.stop_ids)
    for ids, truncated in zip(responses, rows.truncated_R, strict=True):
        if truncated and len(ids) > 1:
            ids.pop()  # The stop token, which the teacher had not reached.
    cap = sampling.max_new_tokens
    return Sampled(Rows.of(responses, sampling.group_size, cap, pair.stop_ids), decoded)
