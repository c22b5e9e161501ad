"""Modelfiles in real Ollama, against transformers' `apply_chat_template`. The chats are model-written."""

import functools
from datetime import date

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from support import trl_templates
from support.ollama import BOS, STOP, running, write_parrot
from support.sweep import SWEEP
from trainwright.backend.checkpoints.ollama import OllamaChat, modelfile
from trainwright.backend.checkpoints.ollama.writing import OWN_RENDERER
from trainwright.backend.data.tokenize.dialect import Dialect
from trainwright.backend.data.tokenize.templates import NAMED_TEMPLATES

ROLES = {"bos_token": BOS, "eos_token": STOP}
TEMPLATES = {name: "{{ bos_token }}" + text for name, text in NAMED_TEMPLATES.items()}
TEMPLATES |= {name: trl_templates.template(name) for name in trl_templates.NAMES}
WITH_TOOLS = ["plain", "chatml", "qwen2_5", "qwen3", "llama3_2", "mistral_medium_3_5"]
WITHOUT_TOOLS = ["smollm2", "gemma3", "mistral", "deepseek_r1_distill", "gptoss", "qwen3_5_think"]


def message(role, content, *calls, **more):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": role, "content": content, **more} | ({"tool_calls": calls} if calls else {})


def function(name, required, **properties):
    parameters = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    return {"type": "function", "function": {"name": name, "description": f"<{name}> & é", "parameters": parameters}}


RULES = message("system", "\tYou keep a {{ bakery }}.\u3000")
FIRST, SECOND = message("user", '\u00a0 Is the """rye""" ready?\n'), message("user", "\n\n麵包 \\n & <b>buns</b>? ")
ANSWER, BRIEF = message("assistant", "\n\n Not yet.\n\nSoon.\t\n"), message("assistant", "No")
REASONED = message("assistant", "At six.", thinking="\nThe oven is cold.\n")
INLINE = message("assistant", "<think>\nThe oven is cold.\n</think>\n\nAt six.")
ITEMS = {"type": "array", "items": {"type": "string"}, "description": 'As in "a, b": {c}\\'}
TOOLS = [function("order", ["loaves"], loaves=ITEMS, when={"type": "string", "enum": ["now"]}), function("hours", [])]
ORDER = ("order", {"loaves": ["rye, <dark>", 'é "x": \\u003c\n'], "when": {"at": 6.5, "by": None, "or": []}})
CALL, RESULT = message("assistant", "", ORDER), message("tool", '\n{"ok": "<é>"} ')
CHATS = {
    "plain chats": [[FIRST], [SECOND]],
    "multi-turn chats": [[SECOND, ANSWER, FIRST], [FIRST, BRIEF, SECOND, ANSWER, SECOND, BRIEF, FIRST, ANSWER, FIRST]],
    "chats that open with a reply": [[BRIEF, FIRST, ANSWER, SECOND]],
    "chats with a later system message": [[FIRST, BRIEF, message("system", " Be kind.\n"), SECOND, ANSWER, FIRST]],
    "chats with earlier reasoning": [[FIRST, REASONED, SECOND, INLINE, FIRST]],
    "tool chats": [
        [FIRST],
        [FIRST, BRIEF, SECOND, CALL, RESULT],
        [FIRST, CALL, RESULT, ANSWER, SECOND, CALL | {"thinking": "Ask. "}, RESULT, CALL, RESULT],
        [SECOND, message("assistant", " Wait.\n", ("hours", {}), ORDER), RESULT, RESULT, BRIEF, FIRST],
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, llama_cpp):
    folder = tmp_path_factory.mktemp("ollama")
    write_parrot(llama_cpp, folder / "parrot.gguf")
    return folder


@pytest.fixture(scope="module")
def server(ollama, folder):
    with running(ollama, folder) as server:
        yield server


@pytest.fixture
def create(server, folder):
    def create(template, gguf="parrot.gguf", stops=(STOP,), context=32768, sampling=None, **more):
        chat = None
        if template is not None:
            dialect = Dialect(template, ROLES)
            bos = BOS if trained(template, [FIRST]).startswith(BOS) else None
            chat = OllamaChat(lambda turns, tools, prompt, **given: dialect.render(turns, tools, given, prompt), bos)
        made = modelfile(gguf, None, chat, stops, context, sampling or {}, **more)
        (folder / "Modelfile").write_text(made.text, encoding="utf-8")
        server.create("tuned", folder / "Modelfile")
        return made

    return create


@functools.cache
def tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **ROLES)


def trained(template, messages, tools=None, prompt=True, **variables):
    """None if the template refuses."""

    def tried(messages):
        options = {"chat_template": template, "add_generation_prompt": prompt, "tokenize": False}
        try:
            return tokenizer().apply_chat_template(messages, tools=tools, **options, **variables)
        except Exception:
            return None

    if "At six." not in (tried([FIRST, message("assistant", "At six."), FIRST]) or ""):
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    return tried([each | {"reasoning_content": each["thinking"]} if "thinking" in each else each for each in messages])


def prompts(server, template, kind):
    """Pairs of Ollama's prompt and the trained one."""
    pairs, tools = [], TOOLS if kind == "tool chats" else None
    for turns in CHATS[kind]:
        for messages, think in ((turns, None), ([RULES, *turns], None), (turns, False)):
            variables = {} if think is None else {"enable_thinking": think}
            if (wanted := trained(template, messages, tools, **variables)) is not None:
                pairs.append((server.prompt("tuned", messages, tools=tools, think=think), wanted.removeprefix(BOS)))
    return pairs


@pytest.mark.parametrize("name", TEMPLATES if SWEEP else WITH_TOOLS + WITHOUT_TOOLS)
def test_ollama_writes_the_trained_prompt_or_the_modelfile_says_otherwise(server, create, name):
    template = TEMPLATES[name]
    made = create(template)
    for kind in CHATS:
        if kind == "tool chats" and kind not in made.checked:
            refusal = server.post("chat", model="tuned", messages=[FIRST], tools=TOOLS)
            assert "does not support tools" in refusal["error"]
            takes_tools = trained(template, [FIRST], TOOLS) not in (None, trained(template, [FIRST]))
            assert takes_tools == any("will refuse tools" in warning for warning in made.warnings)
        elif not any(kind in warning for warning in made.warnings):
            pairs = prompts(server, template, kind)
            assert bool(pairs) == (kind in made.checked)
            for written, wanted in pairs:
                assert written == wanted, kind
    assert all(f"# Warning: {warning}\n" in made.text for warning in made.warnings)
    if name in WITH_TOOLS + WITHOUT_TOOLS:
        assert made.checked[:2] == ["plain chats", "multi-turn chats"]
        assert ("tool chats" in made.checked) == (name in WITH_TOOLS)


def test_a_prompt_has_one_bos_and_a_reply_ends_on_the_stop_token(server, create):
    template, asked = TEMPLATES["gemma3"], [message("user", "Is it ready?")]
    assert create(template, stops=['say """', STOP]).warnings == []
    answer = server.post("chat", model="tuned", messages=asked, options={"num_predict": 5})
    assert answer["prompt_eval_count"] == 1 + len(trained(template, asked).removeprefix(BOS))
    assert (answer["message"]["content"], answer["done_reason"]) == ("Aye.", "stop")
    create(template, stops=[])
    assert server.post("chat", model="tuned", messages=asked, options={"num_predict": 5})["done_reason"] == "length"


def test_a_completion_model_is_given_the_text_alone(server, create):
    create(None)
    answer = server.post("generate", model="tuned", prompt=" Once {{ upon")
    assert (answer["prompt_eval_count"], answer["response"]) == (1 + len(" Once {{ upon"), "Aye.")


@pytest.mark.parametrize("name", ["qwen3", "llama3_2", "mistral_medium_3_5"])
def test_ollama_reads_the_calls_that_the_template_teaches(server, create, folder, llama_cpp, name):
    template, arguments = TEMPLATES[name], {"loaves": ["rye"]}
    said = message("assistant", "", ("order", arguments), thinking="Rye." if name == "qwen3" else "")
    whole, asked = trained(template, [FIRST, said], TOOLS, prompt=False), trained(template, [FIRST], TOOLS)
    assert whole.startswith(asked)
    reply = whole.removeprefix(asked).strip()
    reply = reply.removesuffix("<|im_end|>").removesuffix("<|eot_id|>").removesuffix("</s>").removesuffix(STOP)
    create(template, gguf=write_parrot(llama_cpp, folder / "it's a caller.gguf", reply).name, context=None)
    answer = server.post("chat", model="tuned", messages=[FIRST], tools=TOOLS)["message"]
    assert [(call["function"]["name"], call["function"]["arguments"]) for call in answer["tool_calls"]] == [
        ("order", arguments)
    ]
    assert (answer["content"], answer.get("thinking", "").strip()) == ("", said["thinking"])


def test_any_text_of_a_template_reaches_the_model(server, create):
    text = '{{ .Prompt }} """\nFROM x\n"""\n\\n \\" `%s` {{/* \r\n\x00\x7f\u00a0\u200b\u2028\ufeff 🥖 -}} "'
    template = "{% for m in messages %}{{ TEXT + m.role + TEXT + m.content }}{% endfor %}{{ TEXT }}"
    template = template.replace("TEXT", ascii(text))
    assert create(template).warnings == []
    assert server.prompt("tuned", [FIRST, BRIEF, SECOND]) == trained(template, [FIRST, BRIEF, SECOND])


def test_a_chat_is_refused_or_continued_or_cut_but_never_miswritten(server, create):
    template = TEMPLATES["gemma"]
    create(template)
    assert trained(template, [RULES, FIRST]) is None
    assert "has no place for such a message" in server.post("chat", model="tuned", messages=[RULES, FIRST])["error"]
    assert server.prompt("tuned", [message("narrator", "Dawn."), FIRST]) is None
    continued = trained(template, [FIRST, BRIEF], prompt=False, continue_final_message=True)
    assert BOS + server.prompt("tuned", [FIRST, BRIEF]) == continued
    too_long = [message("user", "rye " * 9000), BRIEF, SECOND]
    assert BOS + server.prompt("tuned", too_long) == trained(template, [SECOND])


def test_ollama_alters_a_tool_as_the_warning_says(server, create):
    made = create(TEMPLATES["qwen2_5"])
    assert any("sorts a tool's parameters" in warning for warning in made.warnings)
    number = {"type": "integer"}
    sent, altered = (
        function("bake", [], trays=number | {"minimum": 1}, heat=number),
        function("bake", [], heat=number, trays=number),
    )
    assert server.prompt("tuned", [FIRST], tools=[sent]) == trained(TEMPLATES["qwen2_5"], [FIRST], [altered])


@pytest.mark.parametrize("pattern", ["%Y-%m-%d", "%d %b %Y", "%B %d, %Y"])
def test_the_date_is_that_of_the_request(server, create, pattern):
    template = (
        f"You were made on {date.today():%A}, 1 May 1999. Today is {{{{ strftime_now('{pattern}') }}}}. "
        + TEMPLATES["smollm2"]
    )
    made = create(template)
    assert made.warnings == [] and date.today().strftime(pattern) not in made.text
    assert server.prompt("tuned", [FIRST]) == trained(template, [FIRST])


@pytest.mark.parametrize(
    ("before_each", "warned"),
    [
        ("{{ strftime_now('%A') }} ", "seems to write the date"),
        ("Round {{ loop.index }}: ", "differs from the trained one for multi-turn chats"),
        ("{{ m.content | length }} ", "differs from the trained one for plain chats"),
        ("{{ raise_exception('No') }}", "refuses even one user message"),
    ],
)
def test_what_ollama_cannot_write_is_said(before_each, warned):
    dialect = Dialect("{% for m in messages %}" + before_each + "{{ m.role }}: {{ m.content }}\n{% endfor %}", ROLES)
    chat = OllamaChat(lambda turns, tools, prompt, **given: dialect.render(turns, tools, given, prompt))
    made = modelfile("a.gguf", None, chat, [], None, {})
    assert warned in made.warnings[0] and "llama-server" in made.warnings[0]
    assert made.text.startswith(f"# Warning: {made.warnings[0]}\n")


@pytest.mark.parametrize(
    "architecture", [*OWN_RENDERER, "llama", "gemma3", "qwen3", "qwen35", "qwen3vl", "gpt-oss", "lfm2"]
)
def test_a_renderer_that_replaces_the_template_is_warned_of(server, create, folder, llama_cpp, architecture):
    file = write_parrot(llama_cpp, folder / "other.gguf", architecture=architecture)
    made = create(TEMPLATES["smollm2"], gguf=file.name, architecture=architecture)
    is_replaced = "\nRENDERER " in server.post("show", model="tuned")["modelfile"]
    assert is_replaced == any("ignores the Modelfile's template" in warning for warning in made.warnings)
    assert is_replaced == (made.checked == [])


def test_sampling_and_context_are_the_models_own(server, create):
    def parameters(**given):
        create(None, stops=[], **given)
        lines = server.post("show", model="tuned")["parameters"].splitlines()
        return {name: float(value) for name, value in map(str.split, lines)}

    assert parameters(context=4096) == {"temperature": 0, "top_k": 50, "top_p": 1, "repeat_penalty": 1}
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": None, "min_p": 1e-05}
    assert parameters(context=8192, sampling=sampling | {"repetition_penalty": 1.05}) == pytest.approx(
        {"temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": 1e-05, "repeat_penalty": 1.05}
        | {"repeat_last_n": 8192, "num_ctx": 8192}
    )
