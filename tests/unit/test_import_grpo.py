"""Importing GRPO and distillation configs. Expected values come from each tool's rules, or from TRL itself."""

import dataclasses
import json
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainwright.backend.config.documents import flattened
from trainwright.backend.config.loading import load_config
from trainwright.backend.errors import InputError
from trainwright.backend.importers import import_config

BASE = {"model_name_or_path": "acme/base", "dataset_name": "acme/sums"}
GRPO = BASE | {"reward_funcs": ["think_format_reward"]}
DISTILL = BASE | {"teacher_model_name_or_path": "acme/large"}
GKD = DISTILL | {"seq_kd": False}
AXOLOTL = {"base_model": "acme/base", "datasets": [{"path": "acme/sums"}], "rl": "grpo"}
KD = {
    "base_model": "acme/base",
    "plugins": ["axolotl.integrations.kd.KDPlugin"],
    "kd_trainer": True,
    "datasets": [{"path": "acme/chats", "type": "axolotl.integrations.kd.chat_template", "logprobs_field": "top"}],
}
FOUR_GPUS = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU", "num_processes": 4}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*documents, overrides=()):
        paths = [tmp_path / f"{number}.json" for number in range(len(documents))]
        for path, document in zip(paths, documents, strict=True):
            path.write_text(json.dumps(document))
        return import_config(paths, overrides)

    return run


def values(result, *keys):
    return [flattened(result.config).get(key) for key in keys]


def dropped(result):
    return {problem.key for problem in result.dropped}


def note(result, key):
    return " ".join(problem.message for problem in result.notes if problem.key == key)


def refused(result, overrides=()):
    return [problem.key for problem in load_config(result.config, overrides).problems]


def offered(result, key="reward_funcs"):
    return shlex.split(note(result, key).partition("If you agree, add: ")[2])


def test_grpo_settings_are_carried(imported):
    theirs = {
        "num_generations": 4,
        "max_completion_length": 300,
        "max_prompt_length": 200,
        "temperature": 0.7,
        "top_p": 0.9,
        "top_k": 50,
        "beta": 0.04,
        "scale_rewards": False,
        "mask_truncated_completions": True,
        "shuffle_dataset": False,
        "chat_template_kwargs": {"enable_thinking": True},
        "loss_type": "dapo",
        "metric_for_best_model": "eval_reward",
    }
    result = imported(GRPO | theirs)
    config = load_config(result.config).config
    assert (refused(result), dropped(result)) == ([], set())
    assert dataclasses.astuple(config.sampling) == (300, 0.7, 4, 0.9, 50)
    assert (config.grpo.beta, config.grpo.scale_rewards, config.grpo.mask_truncated) == (0.04, "none", True)
    assert (config.data.max_length, config.data.shuffle, config.eval.metric) == (200, False, "reward")
    assert config.model.chat_template_kwargs == {"enable_thinking": True}
    assert "left out, never cut" in note(result, "data.max_length")
    assert "user's turn" in note(result, "data.train")


def trl_defaults(module, name):
    return {field.name: field.default for field in dataclasses.fields(getattr(pytest.importorskip(module), name))}


def test_unset_keys_mean_what_they_mean_to_trl(imported):
    theirs, ours = trl_defaults("trl", "GRPOConfig"), load_config(imported(GRPO).config).config
    sampled = [theirs[name] for name in ("max_completion_length", "temperature", "num_generations", "top_p")]
    assert dataclasses.astuple(ours.sampling) == (*sampled, theirs["top_k"] or None)
    assert (ours.grpo.beta, ours.grpo.scale_rewards) == (theirs["beta"], theirs["scale_rewards"])
    assert (ours.train.learning_rate, ours.data.max_length) == (theirs["learning_rate"], "auto")
    for document, theirs, length in (
        (DISTILL, trl_defaults("trl", "DistillationConfig"), "max_completion_length"),
        (GKD, trl_defaults("trl.experimental.gkd", "GKDConfig"), "max_new_tokens"),
    ):
        ours = load_config(imported(document).config).config
        assert (ours.sampling.max_new_tokens, ours.sampling.temperature) == (theirs[length], theirs["temperature"])
        assert ours.train.learning_rate == theirs["learning_rate"]
        assert ours.distill.kl == {1: "reverse", 0.5: "forward"}[theirs["beta"]]
        assert ours.data.max_length == theirs.get("max_length", "auto")


def test_the_batch_counts_prompts(imported):
    sizes = GRPO | {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "num_generations": 16}
    known, unknown = imported(sizes, FOUR_GPUS), imported(sizes)
    assert values(known, "train.batch_size") == [6 * 2 * 4 // 16]
    assert note(known, "train.batch_size") == "counts prompts, not samples: 48 samples a step ÷ 16 generations."
    assert values(unknown, "train.batch_size") == [1]
    assert re.search("rounded up.*number of GPUs", note(unknown, "train.batch_size"))
    assert values(imported(sizes, {"train_batch_size": 96, "zero_optimization": {"stage": 2}}), "train.batch_size") == [
        6
    ]
    assert values(imported(DISTILL, FOUR_GPUS), "train.batch_size") == [32]


@pytest.mark.parametrize(
    ("key", "ours", "other"),
    [
        ("steps_per_generation", 2, 8),
        ("generation_batch_size", 64, 256),
        ("num_iterations", 1, 2),
        ("loss_type", "dapo", "grpo"),
        ("importance_sampling_level", "token", "sequence"),
        ("multi_objective_aggregation", "sum_then_normalize", "normalize_then_sum"),
        ("use_bias_correction_kl", True, False),
        ("sync_ref_model", False, True),
        ("entropy_coef", 0.0, 0.01),
        ("top_entropy_quantile", 1.0, 0.2),
        ("min_p", 0.0, 0.1),
        ("repetition_penalty", 1.0, 1.1),
        ("disable_dropout", True, False),
    ],
)
def test_a_setting_that_we_lack_is_noted_unless_it_asks_for_what_we_do(imported, key, ours, other):
    base = GRPO | {"gradient_accumulation_steps": 2}
    same, changed = imported(base | {key: ours}, FOUR_GPUS), imported(base | {key: other}, FOUR_GPUS)
    assert same.config == changed.config
    assert key not in dropped(same) and not note(same, key)
    assert key in dropped(changed) and "has no counterpart" in note(changed, key)


def test_clipping_and_vllm_are_listed_without_a_note_unless_they_change_the_samples(imported):
    idle = {"epsilon": 0.2, "epsilon_high": 0.28, "use_vllm": True, "vllm_mode": "colocate", "log_completions": True}
    result = imported(GRPO | idle | {"vllm_structured_outputs_regex": "a+", "top_k": 0})
    assert dropped(result) == {*idle, "vllm_structured_outputs_regex"}
    assert [key for key in dropped(result) if note(result, key)] == ["vllm_structured_outputs_regex"]
    assert "Check whether" not in result.yaml and refused(result) == []


def test_grpo_has_no_validation_loss_to_pick_a_checkpoint_by(imported):
    result = imported(GRPO | {"metric_for_best_model": "eval_loss"})
    assert (dropped(result), refused(result)) == ({"metric_for_best_model"}, [])


@pytest.mark.parametrize(
    ("document", "was"),
    [
        (GRPO | {"use_peft": True}, 0.05),
        (DISTILL | {"use_peft": True, "lora_dropout": 0.1}, 0.1),
        (AXOLOTL | {"adapter": "lora", "lora_dropout": 0.2}, 0.2),
    ],
)
def test_a_task_that_samples_loses_its_dropout_with_a_note(imported, document, was):
    result = imported(document)
    assert values(result, "lora.dropout") == [0]
    assert f"was {was}" in note(result, "lora.dropout")
    assert "lora.dropout" not in note(result, result.tools[0])


@pytest.fixture
def own_code(tmp_path):
    """It leaves a mark if it is ever run."""
    (tmp_path / "scores.py").write_text("open(__file__ + '.ran', 'w')\ndef brief(completions, **_): ...\n")
    yield tmp_path / "scores.py"
    assert not (tmp_path / "scores.py.ran").exists()


def test_a_users_function_is_offered_and_never_carried(imported, own_code):
    theirs = BASE | {
        "reward_funcs": ["scores.brief", "think_format_reward", "lab.checks.tidy"],
        "reward_model_name_or_path": "acme/judge",
        "reward_weights": [0.5, 2, 1, 1e-5],
    }
    result = imported(theirs)
    assert not re.search("brief|tidy", json.dumps(result.config))
    assert refused(result) == ["grpo.rewards"]
    assert dropped(result) == {"reward_funcs", "reward_weights"}
    wanted = ["reward_model", f"{own_code}:brief", "pattern", f"{own_code.parent}/lab/checks.py:tidy"]
    taken = imported(theirs, overrides=offered(result))
    assert not note(taken, "reward_funcs") and not note(taken, "grpo.rewards")
    for loaded in (load_config(result.config, offered(result)), load_config(taken.config)):
        grpo = loaded.config.grpo
        assert (loaded.problems, grpo.rewards, grpo.weights) == ([], wanted, [0.5, 2, 1, 1e-5])
        assert grpo.reward_model == "acme/judge"


def test_the_offered_override_survives_an_odd_folder(tmp_path):
    (folder := tmp_path / "it's, [odd]").mkdir()
    (folder / "scores.py").touch()
    (folder / "run.json").write_text(json.dumps(BASE | {"reward_funcs": ["scores.brief"]}))
    result = import_config([folder / "run.json"])
    assert load_config(result.config, offered(result)).config.grpo.rewards == [f"{folder}/scores.py:brief"]


@pytest.mark.parametrize("theirs", [["a.b"], ["think_format_reward"], []])
def test_weights_do_not_pass_to_rewards_that_the_user_chose(imported, theirs):
    result = imported(BASE | {"reward_funcs": theirs, "reward_weights": [-1]}, overrides=["grpo.rewards=valid_json"])
    assert load_config(result.config).config.grpo.weights == [1]
    assert "grpo.reward_weights=[-1]" in note(result, "reward_weights")


def test_the_command_takes_a_function_that_is_asked_for(cli, tmp_path):
    (file := tmp_path / "run.json").write_text(json.dumps(BASE | {"reward_funcs": ["scores.brief"]}))
    printed = cli("import", file, "--json", "--set", f"grpo.rewards=[{tmp_path}/scores.py:brief]")
    assert json.loads(printed)["config"]["grpo"]["rewards"] == [f"{tmp_path}/scores.py:brief"]


def test_an_import_takes_no_override_but_those_of_rewards(imported):
    with pytest.raises(InputError, match="no override that an import takes"):
        imported(GRPO, overrides=["train.steps=3"])


@pytest.mark.parametrize("name", ["scores.py:brief", "./scores.py:brief", "scores.brief", "length", "format"])
def test_no_spelling_gets_a_function_into_the_config(imported, own_code, name):
    for document in (BASE | {"reward_funcs": [name]}, AXOLOTL | {"trl": {"reward_funcs": [name]}}):
        result = imported(document)
        assert values(result, "grpo.rewards", "grpo.reward_model") == [None, None]
        assert refused(result) == ["grpo.rewards"]


def test_the_think_format_pattern_scores_as_trl_does(imported):
    theirs = pytest.importorskip("trl.rewards").think_format_reward
    (pattern,) = values(imported(GRPO), "grpo.pattern")
    texts = ["<think>a\nb</think>\nc", "<think></think>", "\n<think>a</think>", "<think>a", "a</think>", ""]
    texts += ["<think>a</think>\n<think>b</think>", "<think>a</think></think>"]
    assert [float(bool(re.search(pattern, text))) for text in texts] == theirs([[{"content": text}] for text in texts])


def test_trls_accuracy_is_not_replaced_unasked(imported):
    result = imported(BASE | {"reward_funcs": ["accuracy_reward"]})
    assert refused(result) == ["grpo.rewards"]
    assert offered(result) == ["grpo.rewards=[final_number]", "data.columns.completion=solution"]
    assert refused(result, offered(result)) == []


@pytest.mark.parametrize(
    ("longest", "expected", "said"),
    [
        (1280, [["length", "pattern"], [3, 2], 1024], "advantages are the same"),
        (2048, [["length", "pattern"], [3, 2], 1024], "ranked differently"),
        (1024, [["pattern"], [2], None], "left out"),
    ],
)
def test_the_overlong_punishment_becomes_length(imported, longest, expected, said):
    rewards = {"reward_funcs": ["get_soft_overlong_punishment", "think_format_reward"], "reward_weights": [3, 2]}
    result = imported(BASE | rewards | {"max_completion_length": longest})
    assert values(result, "grpo.rewards", "grpo.reward_weights", "grpo.target_length") == expected
    assert said in note(result, "reward_funcs") and refused(result) == []


@pytest.mark.parametrize(
    ("document", "key"),
    [
        (GRPO | {"reward_weights": [1, 2]}, "reward_weights"),
        (GRPO | {"reward_weights": ["heavy"]}, "reward_weights"),
        (GRPO | {"scale_rewards": "rank"}, "scale_rewards"),
        (GKD | {"lmbda": 2}, "lmbda"),
    ],
)
def test_a_value_that_trl_would_refuse_is_refused(imported, document, key):
    with pytest.raises(InputError) as error:
        imported(document)
    assert [problem.key for problem in error.value.problems] == [key]


def test_axolotls_grpo(imported):
    section = {"num_generations": 4, "max_completion_length": 96, "use_vllm": True, "loss_type": "dr_grpo"}
    result = imported(
        AXOLOTL
        | {"trl": section | {"reward_funcs": ["acme/judge-1.5b"]}, "vllm": {"port": 8000}, "rl_beta": 0.01}
        | {"micro_batch_size": 8, "sequence_len": 400, "datasets": [{"path": "acme/sums", "type": "prep.to_prompt"}]}
    )
    assert result.config["grpo"] == {
        "generations": 4,
        "max_new_tokens": 96,
        "beta": 0.01,
        "reward_model": "acme/judge-1.5b",
        "rewards": ["reward_model"],
    }
    assert values(result, "train.batch_size", "data.max_length") == [2, 400]
    assert dropped(result) == {"trl.use_vllm", "trl.loss_type", "vllm.port", "datasets.0.type"}
    assert "never run" in note(result, "datasets.0.type") and refused(result) == []


def test_a_second_reward_model_is_not_lost_silently(imported):
    result = imported(AXOLOTL | {"trl": {"reward_funcs": ["acme/judge", "acme/critic"]}})
    assert "acme/critic" in note(result, "trl.reward_funcs") and refused(result) == ["grpo.rewards"]


def test_trls_distillation_is_on_policy(imported):
    result = imported(DISTILL | {"beta": 0.0, "temperature": 2, "top_p": 0.9, "teacher_model_revision": "v2"})
    wanted = {"teacher": "acme/large", "kl": "forward", "on_policy": True, "temperature": 2, "max_new_tokens": 512}
    assert (result.config["distill"], refused(result)) == (wanted, [])
    assert dropped(result) == {"top_p", "teacher_model_revision"}
    several = imported(DISTILL | {"teacher_model_name_or_path": {"sums": "acme/large", "code": "acme/coder"}})
    assert refused(several) == ["distill.teacher"]


@pytest.mark.parametrize(
    ("share", "kl", "on_policy"),
    [
        (0, "forward", False),
        (0.3, "forward", False),
        (0.5, "forward", True),
        (0.9, "reverse", True),
        (1, "reverse", True),
    ],
)
def test_gkd_takes_the_nearest_and_says_so(imported, share, kl, on_policy):
    result = imported(GKD | {"beta": share, "lmbda": share})
    assert (values(result, "distill.kl", "distill.on_policy"), refused(result)) == ([kl, on_policy], [])
    assert ["nearest" in note(result, key) for key in ("distill.kl", "distill.on_policy")] == [0 < share < 1] * 2


def test_gkds_sampling_temperature_does_not_reach_a_loss_on_the_datas_replies(imported):
    settings = GKD | {"temperature": 0.5, "max_new_tokens": 64, "seq_kd": True, "use_peft": True}
    offline, online = imported(settings | {"lmbda": 0}), imported(settings | {"lmbda": 1})
    assert values(offline, "distill.temperature", "lora.dropout") == [None, 0.05]
    assert (dropped(offline), refused(offline)) == ({"temperature", "max_new_tokens", "seq_kd"}, [])
    assert (values(online, "distill.temperature", "distill.max_new_tokens"), dropped(online)) == ([0.5, 64], set())
    assert "also divides" in note(online, "distill.temperature")


def test_axolotls_distillation_needs_the_teacher_itself(imported):
    result = imported(KD | {"kd_ce_alpha": 0.2, "kd_alpha": 0.8, "kd_temperature": 2, "kd_beta": 1})
    assert values(result, "task", "distill.kl", "distill.temperature") == ["distill", "reverse", 2]
    assert dropped(result) == {"kd_ce_alpha", "kd_alpha", "datasets.0.logprobs_field"}
    assert "log-probabilities" in note(result, "distill.teacher") and "square" in note(result, "kd_temperature")
    assert (refused(result), refused(result, ["distill.teacher=acme/large"])) == (["distill.teacher"], [])
    assert "plugins" in dropped(imported(KD | {"plugins": [*KD["plugins"], "acme.OwnPlugin"]}))


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("auto")
_VALUES = _SCALARS | st.lists(_SCALARS, max_size=2) | st.dictionaries(st.text(max_size=2), _SCALARS, max_size=1)
_KEYS = """reward_funcs reward_weights reward_model_name_or_path num_generations generation_batch_size top_k beta trl
steps_per_generation max_completion_length scale_rewards loss_type lmbda temperature teacher_model_name_or_path plugins
kd_beta kd_temperature kd_online_server_model chat_template_kwargs per_device_train_batch_size"""


@given(
    base=st.sampled_from([GRPO, DISTILL, GKD, AXOLOTL, KD]),
    changes=st.dictionaries(st.sampled_from(_KEYS.split()), _VALUES, min_size=1, max_size=2),
)
def test_any_value_is_imported_or_refused_in_words(tmp_path_factory, base, changes):
    path = tmp_path_factory.getbasetemp() / "odd.json"
    path.write_text(json.dumps(base | {"trl": changes} | changes))
    try:
        result = import_config([path])
    except InputError:
        return
    assert json.loads(result.model_dump_json())["yaml"] == result.yaml
