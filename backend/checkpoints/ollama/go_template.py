"""A layout as a Go template. Ollama's templates have no string functions, so trimming and JSON are spelled out.

Every literal is a Go string, on a line that ends with an action. So no text can open an action or close the Modelfile's
quotes, and none holds a character that the Modelfile's parser drops.
"""

import calendar
import re
from collections import defaultdict
from collections.abc import Iterable

from trainwright.backend.checkpoints.ollama.layout import HOLE, REFUSED, SKIPPED, TRIMS, Layout, Place, Tools
from trainwright.backend.data.tokenize.dialect import END_THINK, THINK

_TESTS = {
    "tools": "$.Tools",
    "system": "$hasSystem",
    "unthinking": "and $.IsThinkSet (not $.Think)",
    "calls": "$calls",
    "only_calls": "and $calls (not $content)",
    "thought": "$thought",
    "current": "ge $i $lastUser",
}
_REFUSE = 'template "The model\'s chat template has no place for such a message, in this order of roles" $'
"""No template has that name, so Ollama answers with an error that quotes it."""
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}


def go_template(layout: Layout) -> str:
    return _Writer(layout).text()


def quoted(text: str) -> str:
    return '"' + "".join(_ESCAPES.get(c, c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '"'


class _Writer:
    """Its methods give actions, without their braces."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._defined: dict[str, list[str]] = {}

    def text(self) -> str:
        layout = self._layout
        ends = {at: text for at, text in layout.texts.items() if at.role == "end"}
        turns = {at: text for at, text in layout.texts.items() if at.role != "end"}
        known = f"eq $role {' '.join(map(quoted, sorted({at.role for at in turns})))}"
        actions = [
            *('$system := ""', "$hasSystem := false", "$lastUser := 0", '$before := "start"'),
            "range $i, $m := .Messages",
            *_when('eq $m.Role "user"', "$lastUser = $i"),
            *_when('and (eq $i 0) (eq $m.Role "system")', "$system = $m.Content", "$hasSystem = true"),
            "end",
            "range $i, $m := .Messages",
            *_when("and (eq $i 0) $hasSystem", "continue"),
            *("$role := $m.Role", "$content := $m.Content", "$thought := $m.Thinking", "$calls := $m.ToolCalls"),
            *_when(f"not ({known})" if layout.tools else f"or $calls (not ({known}))", _REFUSE),
            *(_split_thought(layout.after_thought) if layout.after_thought else ()),
            *self._parts(turns),
            "$before = $role",
            *_when('eq $role "assistant"', '$before = or (and $calls "call") "reply"'),
            "end",
            *self._parts(ends),
        ]
        for name, body in self._defined.items():
            actions += [f"define {quoted(name)}", *body, "end"]
        return "\n".join([*self._for_parsers(), *_indented(actions)])

    def _for_parsers(self) -> list[str]:
        """Ollama finds the tags of reasoning and of calls in the template's source, as text beside these fields."""
        tools = self._layout.tools
        tags = [f"{THINK}{{{{ .Thinking }}}}{END_THINK}"] if self._layout.thinks else []
        tags += [f"{{{{ if .ToolCalls }}}}{tools.tag} {{{{ end }}}}"] if tools else []
        return [f"{{{{- if false }}}}{{{{ range .Messages }}}}{each}{{{{ end }}}}{{{{ end }}}}" for each in tags]

    def _parts(self, texts: dict[Place, str]) -> list[str]:
        """Whether the message is written, what closes the one before or opens the chat, and the message itself.

        Chosen apart, these repeat far less than whole texts would.
        """
        checks = {at: text if text in (REFUSED, SKIPPED) else "" for at, text in texts.items()}
        written = {at: text for at, text in texts.items() if not checks[at]}
        alike = defaultdict(list)
        for at, text in written.items():
            alike[at.before, at.tools, at.system, at.unthinking].append(text)
        shared = {key: _shared_start(each) for key, each in alike.items()}
        leads = {at: shared[at.before, at.tools, at.system, at.unthinking] for at in written}
        rests = {at: text.removeprefix(leads[at]) for at, text in written.items()}
        return [action for each in (checks, leads, rests) if each for action in self._choice(each, Place._fields)]

    def _choice(self, texts: dict[Place, str], fields: tuple[str, ...]) -> list[str]:
        """Asks only about the fields that make a difference."""
        if len(set(texts.values())) == 1:
            return self._written(next(iter(texts.values())))
        field, rest = fields[0], fields[1:]
        without = {(at[len(at) - len(rest) :], text) for at, text in texts.items()}
        if len(without) == len(dict(without)):
            return self._choice(texts, rest)
        branches: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for value in sorted({getattr(at, field) for at in texts}, reverse=True):
            some = {at: text for at, text in texts.items() if getattr(at, field) == value}
            branches[tuple(self._choice(some, rest))].append(value)
        *tested, otherwise = branches
        actions: list[str] = []
        for body in tested:
            test = _TESTS.get(field) or f"eq ${field} {' '.join(map(quoted, branches[body]))}"
            actions += [f"else if {test}" if actions else f"if {test}", *body]
        return [*actions, *(["else", *otherwise] if otherwise else []), "end"] if actions else [*otherwise]

    def _written(self, text: str) -> list[str]:
        if text in (REFUSED, SKIPPED):
            return [_REFUSE if text == REFUSED else "continue"]
        parts = enumerate(HOLE.split(text))
        return [action for odd, part in parts if part for action in (self._filled(part) if odd % 2 else [quoted(part)])]

    def _filled(self, inside: str) -> list[str]:
        tools = self._layout.tools
        match inside.split():
            case ["tools"] if tools:
                return [self._use("tools", self._tools(tools), "$.Tools")]
            case ["calls"] if tools:
                arguments = self._json("print .Function.Arguments")
                call = [".Function.Name", *self._written(tools.after_name), arguments]
                between = _when("$n", *self._written(tools.between_calls))
                return [self._use("calls", ["range $n, $_ := .", *between, *call, "end"], "$calls")]
            case [name, "json"]:
                return [self._json(f"json ${name}")]
            case [name, "none", "none"]:
                return [f"${name}"]
            case [name, left, right]:
                return [self._use(f"trim {left}, {right}", [*_trim("$", left, right), "$"], f"${name}")]
            case ["yesterday"]:
                return ["yesterdayDate"]
            case ["%b" | "%B"]:
                names = calendar.month_abbr if inside == "%b" else calendar.month_name
                months = [_when(f'eq . "{month:02}"', quoted(names[month])) for month in range(1, 13)]
                return [self._use(inside, [action for each in months for action in each], "slice currentDate 5 7")]
        return ["slice currentDate " + {"%Y": "0 4", "%m": "5 7", "%d": "8 10"}[inside]]

    def _use(self, name: str, body: list[str], argument: str) -> str:
        self._defined[name] = body
        return f"template {quoted(name)} {argument}"

    def _tools(self, tools: Tools) -> list[str]:
        """Field by field, since Ollama's `json` would put "required" before "properties"."""
        function = '{"name":%s,"description":%s,"parameters":{"type":%s,"properties":%s%s}}'
        pattern = function if tools.only_function else '{"type":"function","function":' + function + "}"
        fields = "(json $f.Name) (json $f.Description) (json $f.Parameters.Type) $f.Parameters.Properties $required"
        return [
            "range $n, $tool := .",
            *_when("$n", *self._written(tools.between_tools)),
            *("$f := $tool.Function", '$required := ""'),
            *_when("$f.Parameters.Required", '$required = print ",\\"required\\":" (json $f.Parameters.Required)'),
            self._json(f"printf {quoted(pattern)} {fields}", tools.indent),
            "end",
        ]

    def _json(self, compact: str, indent: int | None = None) -> str:
        """Go's JSON as Python's: with spaces or indented, and with no escapes for HTML."""
        unescaped = [_when(f'eq $skip "u{ord(c):04x}"', f"$c = {quoted(c)}") for c in "<>&\u2028\u2029"]
        body = ["$inString := false", '$skip := ""', '$line := "\\n"', "range $n := len $"]
        body += [*_when("$skip", "$skip = slice $skip 1", "continue"), "$rest := slice $ $n", "$c := slice $rest 0 1"]
        body += ['if eq $c "\\\\"', "$skip = slice $rest 1 2", *_when('eq $skip "u"', "$skip = slice $rest 1 6")]
        body += ["$c = print $c $skip", *(action for each in unescaped for action in each), "$c"]
        body += ['else if eq $c "\\""', "$inString = not $inString", "$c", "else if $inString", "$c"]
        body += ['else if eq $c ":"', '": "', 'else if eq $c ","', 'print "," $line' if indent else '", "']
        if indent:
            body += ['else if eq $c "{" "["', 'if eq (slice $rest 0 2) "{}" "[]"', "slice $rest 0 2", "$skip = $c"]
            body += ["else", f"$line = print $line {quoted(' ' * indent)}", "print $c $line", "end"]
            body += ['else if eq $c "}" "]"', f"$line = slice $line 0 (len (slice $line {indent}))", "print $line $c"]
        return self._use(f"json {indent}" if indent else "json", [*body, "else", "$c", "end", "end"], compact)


def _shared_start(texts: list[str]) -> str:
    """It does not end inside a hole."""
    first, last = min(texts), max(texts)
    length = next((at for at, character in enumerate(first) if character != last[at]), len(first))
    return re.sub("\ue000[^\ue001]*$", "", first[:length])


def _when(test: str, *actions: str) -> list[str]:
    return [f"if {test}", *actions, "end"]


def _trim(variable: str, left: str, right: str) -> list[str]:
    """Go slices bytes, and has no minus: the length of a string without its first n bytes stands for that."""
    actions = []
    for characters, is_left in ((TRIMS[left], True), (TRIMS[right], False)):
        tests: list[str] = []
        for width in sorted({len(c.encode()) for c in characters}):
            cut = str(width) if is_left else f"(len (slice {variable} {width}))"
            head, tail = f"slice {variable} 0 {cut}", f"slice {variable} {cut}"
            edge, kept = (head, tail) if is_left else (tail, head)
            wide = " ".join(quoted(c) for c in characters if len(c.encode()) == width)
            test = f"if and (ge (len {variable}) {width}) (eq ({edge}) {wide})"
            tests += [f"else {test}" if tests else test, f"{variable} = {kept}"]
        actions += [f"range len {variable}", *tests, "else", "break", "end", "end"] if tests else []
    return actions


def _split_thought(trim: str) -> list[str]:
    def begins(text: str, tag: str) -> str:
        return f"and (ge (len {text}) {len(tag)}) (eq (slice {text} 0 {len(tag)}) {quoted(tag)})"

    found = ["$thought = slice $m.Content 0 $n", f"$content = slice $rest {len(END_THINK)}"]
    return _when(
        'and (eq $role "assistant") (not $thought)',
        *(
            "range $n := len $m.Content",
            "$rest := slice $m.Content $n",
            *_when(begins("$rest", END_THINK), *found),
            "end",
        ),
        *_when(begins("$thought", THINK), f"$thought = slice $thought {len(THINK)}"),
        *_trim("$thought", "newlines", "newlines"),
        *_when("ne $content $m.Content", *_trim("$content", trim, "none")),
    )


def _indented(actions: Iterable[str]) -> list[str]:
    lines, depth = [], 0
    for action in actions:
        word = action.partition(" ")[0]
        depth -= word in ("end", "else")
        lines.append(f"{'  ' * depth}{{{{- {action} }}}}")
        depth += word in ("if", "else", "range", "define")
    return lines
