"""Every chat template that TRL ships, in SFT, worked examples, guidance and evaluation."""

import re
from datetime import datetime
from importlib.resources import files

import pytest
from support import SMALL, WORLD, base_model, rows, run, save
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from secot.data.examples import as_turns, training_examples
from secot.decoding.stepper import Stepper
from secot.errors import UserError
from secot.models.codec import Codec
from secot.reach.guidance import Guide
from secot.tasks import load_task
from secot.traces.format import END_THINK, THINK, TraceFormat
from secot.traces.writer import gold_completion
from secot.training.corpus import Example, encode

TEMPLATES = {
    path.name.removesuffix(".jinja"): path.read_text()
    for path in sorted((files("trl") / "chat_templates").iterdir())
    if path.name.endswith(".jinja")
}
TERMINATORS = {
    "cohere2": "<|END_RESPONSE|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<\uff5cend▁of▁sentence\uff5c>",
    "diffusion_gemma|gemma4": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|>",
    "gptoss": "<|return|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "llava|mistral|tinyllama|olmo3_think|olmo3_instruct(?!.*training)": "<eos>",
    "muse": "<|eot|>",
    "phi3|phi4_mini": "<|end|>",
    "": "<|im_end|>",
}
"""Read from the templates' text. The first pattern that fits a name counts."""

TASK = load_task("gridworld", SMALL)
PROBLEM, *EXAMPLES = training_examples(TASK, 3, 0, ())
DIRECT, COT, SEARCH = (TraceFormat(trace=t).resolve(TASK) for t in ("direct", "cot", "se-cot"))
_SPECIAL = re.compile(r"<[|\uff5c][\w▁]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|</assistant>")


def tokenizer_for(template):
    """Bytes, and the template's own control tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(_SPECIAL.findall(template))))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def tags_after(text, start):
    return re.findall("</?think>", text[text.rindex(start) :])


def steps_of(problem, trace_format):
    return gold_completion(TASK, problem, trace_format).removeprefix(THINK).partition(END_THINK)[0]


def question(problem):
    return TASK.prompt(problem)[-1]["content"].strip()


def check_evaluation(codec):
    """Without examples, the prompt is the template's own."""
    prompt = codec.prompt_text(TASK.prompt(PROBLEM))
    assert question(PROBLEM) in prompt
    if not codec.chat._in_parts:
        assert prompt == codec.tokenizer.apply_chat_template(
            TASK.prompt(PROBLEM),
            tokenize=False,
            add_generation_prompt=True,
            strftime_now=datetime(2024, 7, 26).strftime,
        )
    for trace_format in (DIRECT, COT):
        whole = prompt + codec.decode(
            codec.completion_ids(gold_completion(TASK, PROBLEM, trace_format))
        )
        assert tags_after(whole, question(PROBLEM)) in ([], ["</think>"], ["<think>", "</think>"])


def check_worked_examples(codec):
    for trace_format in (COT, SEARCH):
        prompt = codec.prompt_text([*as_turns(TASK, EXAMPLES, trace_format), *TASK.prompt(PROBLEM)])
        for example, following in zip(EXAMPLES, [*EXAMPLES[1:], PROBLEM], strict=True):
            turn = prompt.partition(question(example))[2].partition(question(following))[0]
            assert steps_of(example, trace_format) in turn
            assert re.findall("</?think>", turn) in (["</think>"], ["<think>", "</think>"])


def check_guidance(codec):
    guide = Guide(TASK, PROBLEM, COT, codec)
    prompt, begun = guide.start(len(guide.steps), "reply")
    assert [visit.step for visit in guide.visits(begun)] == [*range(1, len(guide.steps) + 1)]
    assert guide.steps[0] in codec.decode(guide.start(1, "prompt")[0])
    closed = Stepper(codec, TASK, COT, 1, 8).closed(tuple(guide.tree.path))
    assert closed.startswith(begun)
    whole = codec.tokenizer.decode(prompt) + closed
    assert tags_after(whole, question(PROBLEM)) in (["</think>"], ["<think>", "</think>"])


def check_sft(codec):
    before = codec.prompt_text(TASK.prompt(PROBLEM))
    codec = codec.with_markers()
    for trace_format, tags in ((DIRECT, []), (SEARCH, ["<think>", "</think>"])):
        trace = gold_completion(TASK, PROBLEM, trace_format)
        [row] = encode(codec, [Example("", PROBLEM, TASK.prompt(PROBLEM), trace)], False)
        [(reply, _)] = row.branches
        assert reply == codec.completion_ids(trace)
        prompt = codec.tokenizer.decode(row.prompt)
        assert tags_after(prompt + codec.decode(reply), question(PROBLEM)) == tags
    assert prompt.startswith(re.sub(r"(</?think>\s*)+\Z", "", before))
    # The checkpoint's template gives that prompt by itself.
    assert Codec(codec.tokenizer).prompt_text(TASK.prompt(PROBLEM)) == prompt


def is_variant(name):
    return re.search(r"_training|_v\d+$", name)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if is_variant(n) else n for n in TEMPLATES]
)
def test_a_template_carries_traces(name, monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", None)  # No clock.
    codec = Codec(tokenizer_for(TEMPLATES[name]))
    terminator = next(end for pattern, end in TERMINATORS.items() if re.match(pattern, name))
    assert codec.tokenizer.decode(codec.terminator) == terminator
    for check in (check_evaluation, check_worked_examples, check_guidance, check_sft):
        check(codec)


def test_a_reply_stops_where_an_earlier_turn_would_and_not_after_a_thought():
    def stops(name):
        codec = Codec(tokenizer_for(TEMPLATES[name]))
        return codec.tokenizer.convert_ids_to_tokens(list(codec.stop_ids))

    assert stops("olmo3_instruct") == ["<eos>", "<|im_end|>"]
    assert stops("gptoss") == ["<|return|>", "<eos>"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('no') }}", "fails: no"), ("{% if %}", "fails"), ("hello", "drops the")],
)
def test_a_broken_template_is_named(template, cause):
    with pytest.raises(UserError, match=cause):
        Codec(tokenizer_for(template))


def test_a_model_whose_template_opens_think_learns_whole_traces(tmp_path):
    base = base_model(tmp_path / "base", template=TEMPLATES["deepseek_r1_distill"])
    problems = save(tmp_path / "world.jsonl", [WORLD])
    world = {"task": "gridworld", "task_options": SMALL, "problems": problems}
    data = run("data", trace="cot", out=tmp_path / "data", **world)
    [row] = rows(data / "train.jsonl")
    [probed] = rows(
        run(
            "probe", model=base, shots=0, rollouts=1, max_new_tokens=80, out=tmp_path / "p", **world
        )
        / "probe.jsonl"
    )
    assert "".join(text for text, _ in probed["tokens"]).startswith("Step 1")

    recipe = {"max_steps": 60, "learning_rate": 0.01, "candidates": 1, "validation_count": 0}
    model = run(
        "sft", model_name_or_path=base, dataset_name=data, output_dir=tmp_path / "m", **recipe
    )
    out = run("eval", model=model, problems=problems, draft=False, out=tmp_path / "eval")
    assert rows(out / "samples.jsonl")[0]["completion"] == row["completion"][0]["content"]
    stock = AutoTokenizer.from_pretrained(model)
    prompt = stock.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    assert tuple(prompt) == Codec.load(str(model)).prompt_ids(row["prompt"])
    assert "<think>" not in stock.decode(prompt)

    # A checkpoint of 0.1.0 kept its template, and learned to open the tag a second time.
    (model / "chat_template.jinja").write_text(TEMPLATES["deepseek_r1_distill"])
    old = Codec.load(str(model))
    assert old.prompt_text(row["prompt"]).endswith(THINK)
    assert old.decode(old.completion_ids(THINK + "Step 1")) == THINK + "Step 1"
