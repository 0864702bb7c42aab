"""Applies a model's chat template, and finds its stop tokens."""

import dataclasses
import datetime
import functools
import json
import logging
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from opd_jax.config import schema
from opd_jax.errors import UnusableTemplate, UserError, did_you_mean, first_line
from opd_jax.text import turns
from opd_jax.text.control_tokens import ControlTokens

Messages = Sequence[Mapping[str, Any]]

Kwargs = Mapping[str, Any] | None

_log = logging.getLogger(__name__)

_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"'\\]*)\1\s*\)""")
_WORD = re.compile(r"[A-Za-z0-9]{3,}")
# A template may remove a marker from a message, so any of its first few words will do.
_CHARACTERS_LOOKED_FOR = 200

_QUESTION = "QUESTION"

_FIRST_ROLE = re.compile(r"(?is).*?(?:system|user|human).")
_ROLE_CHARACTERS = 40


class RenderedPrompts:
    """Recognises, by `text in`, a prompt that opens as the template's do, with or without a BOS.

    `sample` is the template's prompt for `_QUESTION`.
    """

    def __init__(self, tokenizer: Any, control: ControlTokens, sample: str) -> None:
        self._control, self._has_template = control, bool(tokenizer.chat_template)
        self._bos = tokenizer.bos_token or ""
        self._writes_bos = self._has_template and sample.startswith(self._bos)
        lead, _, rest = sample.removeprefix(self._bos).lstrip().partition(_QUESTION)
        opening = found[0] if (found := _FIRST_ROLE.match(lead)) else lead.rstrip()
        swapped = opening.replace("system", "user"), opening.replace("user", "system")
        self._openings, self._ending = tuple(filter(None, {opening, *swapped})), rest.strip()

    def __contains__(self, text: str) -> bool:
        if not self._has_template:
            token = self._control.pattern.match(text)
            return bool(token and _FIRST_ROLE.match(text[: token.end() + _ROLE_CHARACTERS]))
        body = text.removeprefix(self._bos).lstrip()
        if body.startswith(self._openings):
            # "User: " may well open a question about a dialogue.
            return not text.lstrip()[0].isalnum() or self._ending in body
        # R1's template puts the system message between the BOS and the first role.
        has_bos = bool(self._bos) and text.startswith(self._bos)
        return has_bos and any(opening in text for opening in self._openings)

    def with_one_bos(self, text: str) -> str:
        """Gives a prompt the BOS that the template writes, or takes that which encoding adds."""
        if self._writes_bos:
            return self._bos + text.removeprefix(self._bos)
        adds_bos = not self._has_template and self._control.ids([""], add_special_tokens=True)[0]
        return text.removeprefix(self._bos) if adds_bos else text


def stop_ids(tokenizer: Any, *configs: Mapping[str, Any]) -> list[int]:
    """Returns the tokenizer's end token, and those of the first config that names any.

    Nothing else is taken from a generation config: sampling follows the run's settings alone.
    """
    named = [c["eos_token_id"] for c in configs if c.get("eos_token_id") is not None][:1]
    candidates = [*named, tokenizer.eos_token_id]
    flat = [i for item in candidates for i in (item if isinstance(item, list) else [item])]
    return list(dict.fromkeys(i for i in flat if i is not None))


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    """Turns conversations into one model's prompts."""

    role: str
    tokenizer: Any
    settings: schema.Model
    # What a template that writes the date takes for today.
    date: datetime.date = dataclasses.field(default_factory=datetime.date.today)
    # The model's, in tokens. A longer prompt is skipped.
    context: int = sys.maxsize
    _warnings: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)

    def check_template(self) -> None:
        """Refuses a chat template whose prompts would not ask the model for a reply."""
        template = self.tokenizer.chat_template
        if isinstance(template, str) and not template.strip():
            raise self._unusable("is empty")
        self._check_template_kwargs()
        if not template:
            return
        asked, reply = [_asking(_QUESTION)], "REPLY"
        prompt = self._render(asked)
        if not _shows(prompt, self.settings.system_prompt):
            raise UnusableTemplate(
                f"{self.role}.system_prompt is set, but the chat template of {self.settings.model} "
                "leaves a system message out. Put that text in data.template or teacher.template."
            )
        try:
            unprompted = self._apply(asked, prompting=False)
            answered = self._apply([*asked, {"role": "assistant", "content": reply}], False)
        except UserError:
            return  # This template takes a single turn.
        # Some templates need none: they end a user's turn with all that comes before a reply.
        end = prompt.rpartition(_QUESTION)[2].strip()
        lead, has_reply, _ = answered.rpartition(_QUESTION)[2].partition(reply)
        if has_reply and prompt == unprompted and end != lead.strip():
            is_closed = end.endswith(self.tokenizer.eos_token or ())
            if is_closed or lead.strip().startswith(end):
                raise self._unusable(
                    "has no generation prompt: it ignores add_generation_prompt, so a prompt does "
                    "not open the assistant's turn"
                )

    def _unusable(self, fault: str) -> UserError:
        return UnusableTemplate(
            f"The {self.role}'s chat template, of {self.settings.model}, {fault}. Put a working "
            "one in the model's folder as chat_template.jinja, or remove it from that file and "
            "from tokenizer_config.json."
        )

    def _check_template_kwargs(self) -> None:
        """A template ignores what it does not know, so a typo would pass in silence."""
        words = set(re.findall(r"\w+", str(self.tokenizer.chat_template or "")))
        for name, value in self.settings.template_kwargs.items():
            key = f"{self.role}.template_kwargs.{name}"
            if name not in words:
                fix = did_you_mean(name, words) or "Remove it."
                raise UserError(f"{key} is set, but no chat template of that model reads it. {fix}")
            if name == "enable_thinking" and not isinstance(value, bool):
                raise UserError(f"{key} is {value!r}, but it must be True or False.")

    @property
    def wrapping(self) -> str:
        """Returns `teacher.template`. A student has none, so it never reads privileged text."""
        return self.settings.template if isinstance(self.settings, schema.Teacher) else ""

    @functools.cached_property
    def control(self) -> ControlTokens:
        return ControlTokens(self.tokenizer)

    def encode(self, conversations: Sequence[Messages], kwargs: Kwargs = None) -> list[list[int]]:
        """Encodes messages as they are. A problem's prompt comes from `data.encoding`."""
        return self.prompt_ids([self.prompt(messages, kwargs) for messages in conversations])

    def prompt(self, messages: Messages, kwargs: Kwargs = None) -> str:
        """Returns the text that asks for a reply, or that ends in the start of the last message.

        `kwargs` are a row's own arguments to the template, which win over the settings'.
        """
        if messages[-1]["role"] == "assistant":
            prompt = self.prompt(messages[:-1], kwargs)
            start = self.control.quoted(messages[-1]["content"], is_reply=True)
            if turns.OPEN_THINK.search(prompt) and "</think>" not in start:
                return prompt + turns.LEADING_THINK.sub("", start)
            # A template may trim the space with which a start ends.
            turn = self.reply(messages[:-1], messages[-1], kwargs)
            return prompt + turn.rstrip() + start[len(start.rstrip()) :]
        text = self._render(messages, kwargs)
        return turns.OPEN_THINK.sub("", text) if self.settings.strip_think else text

    def prompt_ids(self, prompts: list[str]) -> list[list[int]]:
        # A template writes its own special tokens: adding them here would double the BOS.
        return self.control.ids(prompts, add_special_tokens=not self.tokenizer.chat_template)

    def reply(self, messages: Messages, reply: Mapping[str, Any], kwargs: Kwargs = None) -> str:
        """Returns the text that the template puts after the prompt, up to the end of the turn."""
        reply = self.control.quoted(dict(reply), is_reply=True)
        reasoning = turns.reasoning_of(reply)
        if not self.tokenizer.chat_template:
            turn = reply["content"]
        else:
            turn = turns.rendered(
                self.prompt(messages, kwargs),
                reply,
                lambda said: self._apply([*messages, said], False, kwargs),
                "</think>" in self._template(kwargs),
            )
        if not turns.shows_calls(turn, [reply]):
            raise UserError(
                f"A response calls a tool, and the chat template of {self.settings.model} does not "
                "write that call. Choose a model that calls tools, or leave such rows out."
            )
        if reasoning[:_CHARACTERS_LOOKED_FOR] not in turn:
            self._warn("has thinking off, or has none, so the data's reasoning is not trained on")
        return turn

    @functools.cached_property
    def rendered(self) -> RenderedPrompts:
        bare = dataclasses.replace(self.settings, system_prompt="")
        sample = dataclasses.replace(self, settings=bare).prompt([_asking(_QUESTION)])
        return RenderedPrompts(self.tokenizer, self.control, sample)

    def without_end(self, text: str) -> str:
        """Removes the tokens with which a text closes its turn, since the encoding adds one."""
        ends = self.tokenizer.eos_token, self.tokenizer.pad_token, self.tokenizer.bos_token
        closing = self.control.pattern.findall(self._after_a_reply)[:1]
        ends = tuple(filter(None, (*ends, *closing)))
        while end := next(filter(text.rstrip().endswith, ends), None):
            text = text.rstrip().removesuffix(end)
        return text

    def encode_responses(self, texts: Sequence[str], stop_ids: Sequence[int]) -> list[list[int]]:
        """Returns the ids that this model would sample to write each `response_text` and stop."""
        if self.opens_think:
            texts = [turns.LEADING_THINK.sub("", text) for text in texts]
        texts = [self.control.quoted(self.without_end(text), is_reply=True) for text in texts]
        return self.encode_turns(texts, stop_ids)

    def encode_turns(self, texts: Sequence[str], stop_ids: Sequence[int]) -> list[list[int]]:
        """Returns the ids that this model would sample to write each `reply` and stop."""
        stops = [int(stop) for stop in stop_ids]
        (after,) = self.control.ids([self._after_a_reply])
        closing = ([i for i in after if i in stops] or stops)[:1]
        written = tuple(filter(None, (self.decode([stop]) for stop in stops)))
        texts = [text.rstrip() if text.rstrip().endswith(written) else text for text in texts]
        # Some tokenizers put a space before a text that stands alone, as a reply never does.
        lead = self._hello if self.tokenizer.chat_template else ""
        before, *encoded = self.control.ids([lead + text for text in ("", *texts)])
        encoded = [
            ids[len(before) :] if ids[: len(before)] == before else self.control.ids([text])[0]
            for text, ids in zip(texts, encoded, strict=True)
        ]
        for ids in encoded:
            while ids and ids[-1] in stops:
                ids.pop()
        return [ids + closing for ids in encoded]

    def response_text(self, ids: Sequence[int], truncated: bool, opened: bool | None = None) -> str:
        """Undoes `encode_responses`. Only a `truncated` response does not end in a stop token.

        `opened` says whether its prompt ended in `<think>`, where that differs from the usual.
        """
        text = self.decode([int(i) for i in (ids if truncated else ids[:-1])])
        return f"<think>\n{text}" if (self.opens_think if opened is None else opened) else text

    @functools.cached_property
    def _after_a_reply(self) -> str:
        """Returns what the template writes after a reply's text, in a conversation that goes on."""
        reply, question = "An answer", _asking("Hello.")
        try:
            text = self._apply([question, {"role": "assistant", "content": reply}, question], True)
        except UserError:
            return ""  # This template takes a single turn.
        return text.partition(reply)[2].partition(question["content"])[0]

    @functools.cached_property
    def _hello(self) -> str:
        return self.prompt([_asking("Hello.")])

    @functools.cached_property
    def opens_think(self) -> bool:
        """Tells whether prompts end in `<think>`, so that a response starts inside reasoning."""
        return bool(turns.OPEN_THINK.search(self._hello))

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _template(self, kwargs: Kwargs) -> str:
        tools = (kwargs or {}).get("tools", self.settings.template_kwargs.get("tools"))
        return _dated(self.tokenizer.get_chat_template(tools=tools), self.date)

    def _warn(self, fault: str) -> None:
        if fault not in self._warnings:
            self._warnings.add(fault)
            _log.warning("The %s's chat template %s.", self.role, fault)

    def _render(self, messages: Messages, kwargs: Kwargs = None) -> str:
        text = self._apply(messages, True, kwargs)
        asked = next((m["content"] for m in reversed(messages) if m["role"] == "user"), "")
        if not _shows(text, asked):
            raise self._unusable(f"drops the user's message: {asked[:60]!r} gives {text[:80]!r}")
        for name in kwargs or ():
            if not self.tokenizer.chat_template or name not in self._template(kwargs):
                self._warn(f"does not read {name}, so the rows' value for it has no effect")
        return text

    def _apply(self, messages: Messages, prompting: bool, kwargs: Kwargs = None) -> str:
        if self.settings.system_prompt:
            rest = messages[1:] if messages[0]["role"] == "system" else messages
            messages = [{"role": "system", "content": self.settings.system_prompt}, *rest]
        messages = [self.control.quoted(dict(m), m["role"] == "assistant") for m in messages]
        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        arguments = {**self.settings.template_kwargs, **self.control.quoted(dict(kwargs or {}))}
        arguments |= {"chat_template": self._template(kwargs), "add_generation_prompt": prompting}
        texts, errors = [], []
        for spelling in turns.spellings(messages):
            try:
                text = self.tokenizer.apply_chat_template(spelling, tokenize=False, **arguments)
            except Exception as error:
                errors.append(error)
                continue
            if turns.shows_calls(text, spelling):
                return text
            texts.append(text)
        if texts:
            self._warn("leaves out the tool calls in the data's conversations")
            return texts[0]
        raise UserError(
            f"The {self.role}'s chat template failed on the prompt "
            f"{messages[-1]['content'][:60]!r}: {first_line(errors[0])}. Check its roles, "
            f"{self.role}.system_prompt and {self.role}.template_kwargs."
        ) from errors[0]


def _asking(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


@functools.lru_cache
def _dated(template: str, date: datetime.date) -> str:
    """Returns the template with each call of `strftime_now` replaced by its text on `date`."""
    return _DATE_CALL.sub(lambda call: json.dumps(date.strftime(call["format"])), template)


def _shows(prompt: str, message: str) -> bool:
    """Tells whether a message reached a prompt, though its template may trim, escape or recase."""
    start = message[:_CHARACTERS_LOOKED_FOR]
    if start in prompt:
        return True
    words, prompt = _WORD.findall(start.lower()), prompt.lower()
    return not words or any(word in prompt for word in words)
