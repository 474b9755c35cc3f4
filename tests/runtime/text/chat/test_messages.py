"""Every message reaches the prompt, in a form that the template accepts, or else the log says so."""

import re

import pytest

from tests.runtime.text.chat.templates import OWN, PUBLISHED, WITH_TOOLS, prompt_of, source_of, tokenizer_with
from vattn import Chat, InvalidRequestError

TOOLS = [{"type": "function", "function": {"name": "f", "description": "-"}}]


def only_roles(*roles, otherwise=""):
    return (
        f"{{% for m in messages %}}{{% if m.role in {list(roles)} "
        "or (loop.first and m.role == 'system' and first_system) %}"
        f"<{{{{ m.role }}}}>{{{{ m.content }}}}{{% else %}}{otherwise}{{% endif %}}{{% endfor %}}"
    )


def messages(*roles):
    return [{"role": role, "content": f"text{index}"} for index, role in enumerate(roles)]


def calling(*ids, arguments="{}", content=None):
    calls = [{"id": id, "function": {"name": f"tool{index}", "arguments": arguments}} for index, id in enumerate(ids)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def rendered(source, conversation, **options):
    return prompt_of(tokenizer_with(source), Chat(conversation, **options))


def test_a_developer_message_is_a_system_message_unless_the_template_knows_the_role():
    conversation = messages("developer", "user")
    assert rendered(only_roles("system", "user"), conversation) == "<system>text0<user>text1"
    assert rendered(only_roles("developer", "user"), conversation) == "<developer>text0<user>text1"


@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('Wrong role.') }}"], ids=["skipped", "refused"])
def test_system_messages_move_to_where_the_template_takes_them(otherwise):
    source, conversation = only_roles("user", otherwise=otherwise), messages("system", "user", "developer")
    moved = rendered(source, conversation, chat_template_kwargs={"first_system": True})
    assert moved == "<system>text0\n\ntext2<user>text1"
    assert rendered(source, conversation) == "<user>text0\n\ntext2\n\ntext1"


@pytest.mark.parametrize("name", [*PUBLISHED, "gemma3", "gptoss"])
@pytest.mark.parametrize(
    "roles", [("developer", "user"), ("system", "developer", "user"), ("user", "assistant", "system", "user")]
)
def test_a_published_template_gets_every_instruction(name, roles):
    prompt = rendered(source_of(name), messages(*roles))
    assert sorted(re.findall(r"text\d", prompt)) == [f"text{index}" for index in range(len(roles))]


def test_consecutive_messages_are_joined_only_if_the_template_demands_that_the_roles_alternate():
    conversation = messages("system", "developer", "user", "user", "assistant", "assistant", "user")
    must_alternate = "{{ raise_exception('Alternate.') if not loop.changed(m.role) }}{% if m.role in"
    source = only_roles("system", "user", "assistant")
    assert rendered(source, conversation).count("<user>") == 3
    joined = rendered(source.replace("{% if m.role in", must_alternate), conversation)
    assert joined == "<system>text0\n\ntext1<user>text2\n\ntext3<assistant>text4\n\ntext5<user>text6"


@pytest.mark.parametrize("name", [*PUBLISHED, "gemma3"])
def test_a_published_template_takes_a_coding_agents_conversation(name):
    """Codex begins with several messages of the user's, and Claude Code adds text after a tool's result."""
    conversation = messages("system", "developer", "user", "user", "assistant")
    conversation += [calling("a", content="text5"), result("a", "text6"), {"role": "user", "content": "text7"}]
    prompt = rendered(source_of(name), conversation, tools=TOOLS)
    assert re.findall(r"text\d|tool0", prompt) == [*(f"text{index}" for index in range(6)), "tool0", "text6", "text7"]


@pytest.mark.parametrize("role", ["critic", "tool", "function"])
def test_a_message_whose_role_the_template_would_skip_becomes_a_user_message(role, caplog):
    conversation = messages("system", "user", "assistant", role, "user")
    prompt = rendered(only_roles("system", "user", "assistant"), conversation)
    assert prompt == f"<system>text0<user>text1<assistant>text2<user>{role}: text3\n\ntext4"
    assert not caplog.text


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "deepseekv3", "glm4moe", "gptoss"])
def test_a_published_template_gets_a_message_with_a_role_that_it_does_not_know(name):
    prompt = rendered(source_of(name), messages("user", "assistant", "function"))
    assert re.findall(r"text\d", prompt) == ["text0", "text1", "text2"]


def test_a_template_that_shows_only_the_last_turn_is_followed_and_the_log_says_so_once(caplog):
    source = "{{ messages[0].content if messages[0].role == 'system' }}<user>{{ messages[-1].content }}"
    for _ in range(2):
        assert rendered(source, messages("system", "user", "assistant", "user")) == "text0<user>text3"
    assert re.findall(r"no place for a message with the role (\w+)", caplog.text) == ["user", "assistant"]


def test_a_variable_named_self_is_a_bad_request():
    with pytest.raises(InvalidRequestError, match="self"):
        rendered(only_roles("user"), messages("user"), chat_template_kwargs={"self": 1})


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_several_tool_calls_with_their_text_and_results_all_reach_the_prompt(name):
    ids = ["call_0123456789abcdef", "toolu_01"]
    conversation = [*messages("user"), calling(*ids, content="text1"), result(ids[1], "out1"), result(ids[0], "out0")]
    order = re.findall(r"text\d|tool\d|out\d", rendered(source_of(name), conversation, tools=TOOLS))
    one_at_a_time = "llama" in name
    expected = ["tool0", "out0", "tool1", "out1"] if one_at_a_time else ["tool0", "tool1", "out1", "out0"]
    assert order == ["text0", "text1", *expected]


def test_text_beside_a_tool_call_that_has_no_place_is_reported_in_the_log(caplog):
    source = OWN["hermes"].replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    conversation = [*messages("user"), calling("a", content="text1"), result("a", "out")]
    assert "<assistant>text1</s><assistant><tool_call>" in rendered(source, conversation)
    assert not caplog.text
    assert "text1" not in rendered("{{ raise_exception('No.') if messages[3] }}" + source, conversation)
    assert "no place for the text of a message with tool calls" in caplog.text


@pytest.mark.parametrize("ids", [("call_0123456789abcdef", "call_1"), ("abcdefghi", "a-b-c-d-e"), (None, None)])
def test_ids_are_shortened_for_a_template_that_needs_it_and_still_pair_up(ids):
    conversation = [*messages("user"), calling(*ids), result(ids[0], "out"), result(ids[1], "out")]
    prompt = rendered(OWN["mistral"], conversation)
    short = re.findall(r'"id": "([A-Za-z0-9]{9})"', prompt)
    assert len(set(short)) == 2
    assert re.findall(r"out(\w+)", prompt) == short
    assert rendered(OWN["mistral"], [*conversation, *messages("user")]).startswith(prompt.removesuffix("<assistant>"))
    assert ids[0] != "abcdefghi" or short[0] == ids[0]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        *((blank, "{}") for blank in (None, "", " \n", "null")),
        ('{"path": "a', r'{"invalid_json": "{\"path\": \"a"}'),
        ("[1]", '{"invalid_json": "[1]"}'),
    ],
)
def test_earlier_arguments_that_are_blank_or_cut_off_do_not_end_the_conversation(arguments, shown):
    prompt = rendered(OWN["hermes"], [*messages("user"), calling("a", arguments=arguments), result("a", "error")])
    assert f'{{"name": "tool0", "arguments": {shown}}}' in prompt
