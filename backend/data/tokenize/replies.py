"""The loss mask of a chat: where each reply begins and ends in the text that its template wrote.

A reply begins where the generation prompt for it ends, and ends where a chat that stopped with it would end. Both are
rendered, and laid over the whole text from the last mark that they share with it.
"""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.messages import REASONING, Message
from trainwright.backend.data.tokenize.dialect import (
    ASKED,
    END_THINK,
    REPLY,
    REQUEST,
    RESULT,
    SAID,
    THINK,
    THOUGHT,
    Dialect,
)
from trainwright.backend.data.tokenize.marks import TOOLS, Marked, PlacedMark, Unmarked

Span = tuple[int, int]

USE_PLAIN = "model.chat_template=plain"

_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"
_SPACE = re.compile(r"\s*")
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 4096, 300


class Frame:
    """What a template puts around a reply."""

    def __init__(self, dialect: Dialect, control_tokens: Sequence[str]) -> None:
        self.dialect = dialect
        tokens = "|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True))) or "(?!)"
        self.control, self.tag = re.compile(tokens), re.compile(f"{tokens}|{_TAG}")
        opening, found, closing = dialect.render([REQUEST, REPLY]).rpartition(SAID)
        if not found:
            raise DataError("the chat template leaves out the assistant's reply, so the loss mask would be empty.")
        asked, prompted = (dialect.tried([REQUEST], prompt).rpartition(ASKED)[2] for prompt in (False, True))
        earlier, _, onward = dialect.tried([REQUEST, REPLY, REQUEST | {"content": THOUGHT}]).partition(SAID)
        opening, onward = opening.rpartition(ASKED)[2], onward.partition(THOUGHT)[0]
        self.missing_prompt = (
            opening[len(asked) :].rstrip(" ") if asked == prompted and opening.startswith(asked) else ""
        )
        """What opens a reply, in a template that writes no generation prompt."""
        prompted += self.missing_prompt
        self.header = prompted[
            self.shared(asked, prompted) : self.shared(prompted, earlier.rpartition(ASKED)[2] or opening)
        ]
        """The part of the generation prompt that opens every reply."""
        self.ending = self._ending(closing, onward, prompted)
        """The tokens that end a reply, the last of which stops generation."""
        self.trailer = closing[self.ending[-1].end() if self.ending else 0 :]
        """What follows those at the end of a chat."""
        next_role = self.control.match(onward, _after_space(onward, 0))
        self.ends_on_next_role = bool(next_role and not self.ending)
        self.stop_tokens = [token[0] for token in (*reversed(self.ending), next_role) if token][: len(self.ending) or 1]
        self.mid_chat_stops = {*self.stop_tokens, *([next_role[0]] if next_role else ())}
        before, _, after = dialect.tried([REQUEST, REPLY | {REASONING: THOUGHT}]).partition(THOUGHT)
        tags = [*self.tag.findall(before)[-1:], *self.tag.findall(after.partition(SAID)[0])[:1]]
        own_block = r"[a-z]*\s*".join(map(re.escape, tags)) if len(tags) == 2 else "(?!)"
        self.empty_reasoning = re.compile(rf"(?:{END_THINK}|{own_block})\s*")
        self.remembered: dict[tuple[object, ...], int] = {}
        """Boundaries, by the template's own text around them, which spares most replies two renderings."""

    def _ending(self, closing: str, onward: str, prompted: str) -> list[re.Match[str]]:
        """Some templates also end a chat with an EOS, or with a generation prompt that nobody asked for."""
        always = self.shared(closing.removesuffix(prompted), onward)
        tokens = list(self.control.finditer(closing))
        return tokens[:1] + [token for token in tokens[1:] if token.end() <= always]

    def shared(self, first: str, second: str) -> int:
        """How much they begin alike, in whole tags."""
        length = _shared_length(first, second)
        tags = (tag for text in (first, second) for tag in self.tag.finditer(text, max(0, length - 64), length + 64))
        return min((tag.start() for tag in tags if tag.start() < length < tag.end()), default=length)


class Replies:
    """Those of one chat."""

    def __init__(self, frame: Frame, marked: Marked, kwargs: Mapping[str, Any], whole: Unmarked) -> None:
        self._frame, self._marked, self._kwargs, self._whole = frame, marked, kwargs, whole
        self._context = repr(kwargs), bool(marked.tools)
        self._marks = [found for found in whole.found if self._turn(found) != TOOLS]
        self._by_turn: dict[int, list[int]] = {}
        for number, found in enumerate(self._marks):
            self._by_turn.setdefault(self._turn(found), []).append(number)
        self.text = whole.text

    def _turn(self, found: PlacedMark) -> int:
        return self._marked.parts[found.mark // 2].turn

    def spans(self, turns: Sequence[int]) -> list[Span]:
        """Each mark is then seen to lie on its side of the mask."""
        spans = [span for turn in turns for span in self._spans(turn)]
        starts, trained = [start for start, _ in spans], set(turns)
        for found in self._marks:
            part = self._marked.parts[found.mark // 2]
            if part.kind not in ("call", "key"):  # Templates repeat those in the heading of a turn.
                at = found.at - (found.mark % 2 if part.text else 0)
                inside = (span := bisect_right(starts, at)) > 0 and at < spans[span - 1][1]
                if inside != (part.turn in trained):
                    raise _untold()
        return spans

    def _spans(self, turn: int) -> list[Span]:
        """Two, if the template writes a tool's result between a reply's call and its text."""
        own, messages = self._by_turn.get(turn, []), self._marked.messages
        results = takewhile(lambda later: messages[later]["role"] == "tool", range(turn + 1, len(messages)))
        result = next((self._by_turn[later][0] for later in results if later in self._by_turn), len(self._marks))
        before = [number for number in own if number < result and self._is_first(self._marks[number])]
        after = [self._marks[number] for number in own if number > result and self._is_said(self._marks[number])]
        start = self._start(turn, before[0] if before else None)
        spans = [(start, max(start, self._end(turn, before[-1] if before else None, bool(after))))]
        return [*spans, self._displaced(after[0], after[-1])] if after else spans

    def _is_first(self, found: PlacedMark) -> bool:
        """A call's name may come again, in the heading of its result."""
        return self._whole.places[found.mark][0] == found.at

    def _is_said(self, found: PlacedMark) -> bool:
        return self._marked.parts[found.mark // 2].kind in ("text", "reasoning")

    def _displaced(self, first: PlacedMark, last: PlacedMark) -> Span:
        opening = self._marked.parts[first.mark // 2].edges[0].lstrip()
        closing = self._marked.parts[last.mark // 2].edges[1].rstrip()
        start = first.at - len(opening) * self.text.endswith(opening, 0, first.at)
        end = last.at + len(closing) * self.text.startswith(closing, last.at)
        stop = self._frame.control.match(self.text, _after_space(self.text, end))
        return start, stop.end() if stop and stop[0] in self._frame.mid_chat_stops else end

    def _start(self, turn: int, first: int | None) -> int:
        message, frame = self._marked.messages[turn], self._frame
        limit = len(self.text) if first is None else self._marks[first].at
        own = limit if first is None else self._own_start(self._marks[first])
        since = self._marks[first - 1].at if first else 0
        key = ("start", self._context, turn and self._marked.messages[turn - 1]["role"], self.text[since:limit])
        if (start := frame.remembered.get(key)) is not None:
            start += since
        else:
            start = min(limit, self._after_prompt(turn, limit)) if turn else own
            if turn and first and start >= since:
                self._remember(key, start - since, limit - since)
        reasoning, closed, _ = message["content"].rpartition(END_THINK)
        if first is None or (closed and not reasoning.replace(THINK, "").strip()):
            return start  # An empty block that the row has itself is the row's to decide.
        # One that the template adds would teach a thinking model not to think.
        return max(
            [start, *(min(block.end(), own) for block in frame.empty_reasoning.finditer(self.text, since, limit))]
        )

    def _own_start(self, first: PlacedMark) -> int:
        """The spaces and tags that a text begins with lie before its mark."""
        part = self._marked.parts[first.mark // 2]
        before = self.text[max(0, first.at - len(part.edges[0])) : first.at]
        return first.at - _shared_length(part.edges[0][::-1], before[::-1])

    def _after_prompt(self, turn: int, limit: int) -> int:
        at, tail = self._laid_over(self._rendered(self._marked.messages[:turn], prompt=True))
        tail += self._frame.missing_prompt
        if self.text.startswith(tail, at):
            at += len(tail)
            # Some write no generation prompt after a tool's result, and yet open the reply as any other.
            return at + len(self._frame.header) * self.text.startswith(self._frame.header, at, limit)
        header = self.text.find(self._frame.header, at, limit) if self._frame.header else -1
        return header + len(self._frame.header) if header >= 0 else at + self._frame.shared(tail, self.text[at:])

    def _end(self, turn: int, last: int | None, displaced: bool) -> int:
        messages = self._marked.messages
        if last is None or last + 1 == len(self._marks):
            return self._after_stop(turn, displaced)
        since, limit = self._marks[last].at, self._marks[last + 1].at
        key = ("end", self._context, "tool_calls" in messages[turn], displaced, self.text[since:limit])
        if (end := self._frame.remembered.get(key)) is None:
            end = self._after_stop(turn, displaced) - since
            if 0 <= end <= limit - since and turn + 1 < len(messages):
                self._remember(key, end, limit - since)
        return since + end

    def _after_stop(self, turn: int, displaced: bool) -> int:
        frame, (*earlier, reply) = self._frame, self._marked.messages[: turn + 1]
        is_last = turn == len(self._marked.messages) - 1
        so_far = [*earlier, reply | {"content": ""} if displaced else reply]
        at, tail = self._laid_over(self._whole if is_last else self._rendered(so_far))
        tail = tail.removesuffix(frame.trailer)
        if self.text.startswith(tail, at):
            end = at + len(tail)
            if not frame.ends_on_next_role:
                return end
        else:  # It ends on another token in mid-chat.
            end = at + frame.shared(tail, self.text[at : at + len(tail) + 64])
            if frame.tag.sub("", tail[end - at :]).strip():
                raise _untold()
        if is_last:  # Or the model would never learn to stop.
            going_on = self._rendered([*so_far, RESULT if "tool_calls" in reply else REQUEST]).text
            stop = (
                frame.control.match(going_on, _after_space(going_on, end))
                if going_on[:end] == self.text[:end]
                else None
            )
            self.text = self.text[:end] + (going_on[end : stop.end()] if stop else frame.stop_tokens[0])
            return len(self.text)
        stop = frame.control.match(self.text, _after_space(self.text, end))
        return stop.end() if stop and (frame.ends_on_next_role or stop[0] in frame.mid_chat_stops) else end

    def _rendered(self, messages: list[Message], prompt: bool = False) -> Unmarked:
        if all(message["role"] != "user" for message in messages):  # Some refuse a chat that has no request.
            rules = sum(message["role"] == "system" for message in messages[:1])
            messages = [*messages[:rules], REQUEST, *messages[rules:]]
        return Unmarked(self._frame.dialect.render(messages, self._marked.tools, self._kwargs, prompt))

    def _laid_over(self, partial: Unmarked) -> tuple[int, str]:
        """Where the last mark that it shares with the whole text lies in that, and what it has after the mark."""
        for found in reversed(partial.found):
            places, occurrence = self._whole.places.get(found.mark, ()), partial.places[found.mark].index(found.at)
            if occurrence < len(places) and self._turn(found) != TOOLS:
                return places[occurrence], partial.text[found.at :]
        return 0, partial.text

    def _remember(self, key: tuple[object, ...], boundary: int, length: int) -> None:
        if length <= _LONGEST_REMEMBERED and len(self._frame.remembered) < _MOST_REMEMBERED:
            self._frame.remembered[key] = boundary


def _untold() -> DataError:
    message = "where the chat template writes this row's replies cannot be told. Set model.chat_template to another."
    return DataError(message, USE_PLAIN)


def _after_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _shared_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))
