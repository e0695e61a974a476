"""Random damage gives a clear error or the undamaged results, within the caps of `trials.py`.

The exceptions are the changes that leave another valid model, which no reader can tell from an intended one. The tables
below list them. Each maps the places that were changed to the results that may then differ, and no others may.
"""

import re
import shutil
from collections import Counter
from pathlib import Path
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from bench.peers.gguf_writer import Conversion, as_type
from lockstep import save_quantized
from tests import gguf_vocabularies as vocabularies
from tests.adapters import UNEVEN
from tests.checkpoints import CHAT_TEMPLATE, FAMILIES, update_json, write_tiny_glm
from tests.damage.gguf_harms import GgufHarms
from tests.damage.harms import Harm, harm_bytes, harm_json, harm_safetensors
from tests.damage.trials import Failure, observe
from tests.gguf_models import MODELS, family_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXT = {"tokens", "chat", "ends"}
OVERFLOW = {"overflow"}  # The scores may not differ, but a request may fail because its logits are not finite.
SCORES = {"scores", *OVERFLOW}

# Users edit these, also in a folder that has checksums. A place is a file's name, a colon, and a place in that file.
TOKENIZER = r"(tokenizer(_config)?\.json|vocab\.json|added_tokens\.json|tokenizer\.model|merges\.txt):.*"
EDITS = {
    TOKENIZER: TEXT,
    r"(generation_)?config\.json:\??eos_token_id|generation_config\.json:missing": {"ends"},
    r"config\.json:(max_position_embeddings|max_sequence_length)": {"length"},
}
WEIGHTS = {r".*:weights": SCORES, r".*:a weight that is NaN": OVERFLOW}
# These settings show in no tensor's shape. Format version 1 has no record of them.
UNRECORDED = {
    r"config\.json:(rope_parameters|rms_norm_eps|layer_norm_epsilon|n_head|scale_attn_\w+|activation_function)": SCORES,
}
GGUF = {
    r".*:\??tokenizer\..*": TEXT,
    r".*:\w[\w-]*\.(rope\..*|.*epsilon|.*softcapping|.*scale|attention\.sliding_window.*|expert_used_count)": SCORES,
    r".*:gpt2\.attention\.head_count|.*:the rows of token_embd\.weight": SCORES,  # Nothing else says what these are.
    r".*\.context_length": {"length"},
    r".*:a tensor's type": SCORES,  # The tensor's size is checked, but types such as F16 and BF16 have the same.
    r".*:no (output|rope_freqs)\.weight": SCORES,  # A tied model lacks the first, and most models the second.
}
ADAPTER = {r"adapter_config\.json:(lora_alpha|alpha_pattern|use_rslora)": SCORES}

# These are the errors that may wait until the model is used, with the result that has to be exempt for each.
LATE_ERRORS = {
    "overflow": r"FloatingPointError: the model's logits hold NaN or infinity",
    "length": r"PromptTooLongError: ",
    "tokens": r"CheckpointError: .* is not a valid tokenizer|ValueError: this checkpoint has no tokenizer",
    "chat": r"(Value|Checkpoint)Error: .*chat template",
}
# An error at load is one line that names the file or the field. `{}` stands for the folder.
REFUSAL = (
    r"CheckpointError: .*({}|config\.json: |tensor \S+ is FP8|tokenizer\.(ggml|chat_template)).*"
    r"|ValueError: tensor \S+ holds NaN.*"
)
# With one of these warnings the scores may differ, since that is not in silence.
WARNED = r"config\.json has other settings for positions than it was saved with: \w|These are unused: \w"


def fault_of(outcome, undamaged, exempt, folder):
    """What is wrong with an outcome, or None. The results that are named in `exempt` may differ."""
    if failure := outcome.results.get("load"):
        is_clear = re.fullmatch(REFUSAL.format(re.escape(str(folder))), f"{failure.kind}: {failure.message}")
        is_too_long = "length" in exempt and failure.message.startswith("a KV cache of")
        return None if is_clear or is_too_long else failure
    if any(re.search(WARNED, warning) for warning in outcome.warnings):
        exempt = exempt | SCORES
    for use, result in outcome.results.items():
        if result == undamaged.results[use]:
            continue
        if isinstance(result, Failure):
            allowed = [pattern for name, pattern in LATE_ERRORS.items() if name in exempt]
            if not any(re.match(pattern, f"{result.kind}: {result.message}") for pattern in allowed):
                return result
        elif use not in exempt:
            return f"the {use} changed in silence"
    return None


def harm_file(path):
    """The function that damages this kind of file."""
    if path.suffix == ".gguf":
        return GgufHarms(path)
    by_suffix = {".json": harm_json, ".safetensors": harm_safetensors}
    return by_suffix.get(path.suffix, lambda *arguments: harm_bytes(*arguments)._replace(places=frozenset(["bytes"])))


def assert_safe(child, folder, options, exemptions, seeds):
    """Damage one file of `folder` for each seed, and load the model with `options`."""
    files = sorted(path for path in folder.iterdir() if path.name not in ("README.md", "expected.json"))
    harms, undamaged = {path: harm_file(path) for path in files}, child.run(observe, options)
    failed = [use for use, result in undamaged.results.items() if isinstance(result, Failure)]
    assert failed in ([], ["chat"]), undamaged  # Not every model has a chat template.
    faults, counts = [], Counter()
    for seed in seeds:
        random = Random(f"{folder.name}, {seed}")
        [path] = random.choices(files, [1 if path.name.startswith(("generation", "added")) else 4 for path in files])
        data = path.read_bytes()
        harm = Harm("delete it", None, frozenset(["missing"])) if random.random() < 0.02 else harms[path](random, data)
        path.unlink()
        if harm.content is not None:
            path.write_bytes(harm.content)
        outcome = child.run(observe, options)
        path.write_bytes(data)
        places = [f"{path.name}:{place}" for place in harm.places]
        rules = [results for rule, results in exemptions.items() if any(re.fullmatch(rule, each) for each in places)]
        if fault := fault_of(outcome, undamaged, set().union(*rules), folder):
            faults.append(f"seed {seed}, {path.name}, {harm.description!a}: {fault!a:.400}")
        counts["refused" if "load" in outcome.results else "same" if outcome == undamaged else "exempt"] += 1
    print(dict(counts))  # `pytest -s` shows how the seeds came out.
    assert not faults, "\n".join(faults)
    assert counts["refused"] > len(seeds) / 4


def cases(quick, others, count):
    """The `quick` subjects get `count` seeds. `make large` gives them many more, and tries the `others` too."""
    large = [(name, range(count, 11 * count)) for name in quick] + [(name, range(2 * count)) for name in others]
    return [
        *(pytest.param(name, range(count), id=name) for name in quick),
        *(pytest.param(name, seeds, id=f"{name}, at length", marks=pytest.mark.large) for name, seeds in large),
    ]


def write_gguf(tiny, name, folder):
    """The three kinds of vocabulary, three types of matrices, and whole and split models take turns."""
    conversion, turn = Conversion(tiny(family_of(name), **MODELS[name]).folder), list(MODELS).index(name) % 3
    vocabulary = [
        lambda: vocabularies.of_pipeline(vocabularies.train_by_lines(), "gemma4", bos_token_id=0),
        lambda: vocabularies.of_sentencepiece(vocabularies.train_sentencepiece(), add_space_prefix=True),
        lambda: vocabularies.of_pipeline(vocabularies.train_byte_level(320), pre="llama-bpe", add_bos_token=True),
    ][turn]()
    vocabulary |= {"tokenizer.ggml.eos_token_id": 2, "tokenizer.chat_template": CHAT_TEMPLATE}
    vocabularies.add_metadata(conversion.writer, vocabulary)
    chosen = as_type(["Q4_0", "F16", "Q8_0"][turn])
    folder.mkdir()
    return conversion.write(
        folder / "model.gguf",
        lambda tensor, values: (as_type("F16") if values.shape[-1] % 32 else chosen)(tensor, values),
        tensors_per_file=0 if turn else 24,
    )


QUICK_FILES = ["llama", "gemma4", "qwen3_5_moe"]


@pytest.mark.parametrize(("name", "seeds"), cases(QUICK_FILES, sorted(MODELS.keys() - QUICK_FILES), 40))
def test_a_gguf_file(child, tiny, tmp_path, name, seeds):
    path = write_gguf(tiny, name, tmp_path / name)
    assert_safe(child, path.parent, {"model": path}, WEIGHTS | GGUF, seeds)


@pytest.mark.parametrize(
    ("family", "seeds"), cases(["llama", "glm", "mixtral"], sorted({*FAMILIES} - {"llama", "mixtral"}), 50)
)
def test_a_saved_folder(child, tiny, tmp_path, family, seeds):
    """Between them, the three quick families have the three kinds of vocabulary file."""
    original, folder = tmp_path / "original", tmp_path / family
    if family == "glm":
        write_tiny_glm(original)
    else:
        shutil.copytree(tiny(family).folder, original)
    if family == "mixtral":
        (original / "tokenizer.json").unlink()
        (original / "tokenizer.model").write_bytes(vocabularies.train_sentencepiece().serialized_model_proto())
        added = {"600": {"content": "<tool>", "special": True, "rstrip": True}}
        update_json(original / "tokenizer_config.json", added_tokens_decoder=added, add_bos_token=True)
    save_quantized(original, folder, weights=Random(family).choice(["int8", "int6", "int4"]))
    # A GLM scores a text as the answer to a blank, so its scores depend on the ids of its special tokens.
    exemptions = EDITS | {TOKENIZER: TEXT | SCORES} if family == "glm" else EDITS
    assert_safe(child, folder, {"model": folder}, exemptions, seeds)


RELEASED = [f"released/0.1.0/models/{name}" for name in ("gpt2-int4", "gpt2-int8", "llama-int4", "llama-int8")]


@pytest.mark.parametrize(("name", "seeds"), cases(["quantized-v1", RELEASED[0]], RELEASED[1:], 40))
def test_a_folder_of_format_version_1(child, tmp_path, name, seeds):
    folder = shutil.copytree(FIXTURES / name, tmp_path / Path(name).name)
    assert_safe(child, folder, {"model": folder}, EDITS | WEIGHTS | UNRECORDED, seeds)


@pytest.mark.parametrize(("kind", "seeds"), cases(["safetensors", "pickle"], [], 40))
def test_an_adapter(child, tiny, lora, tmp_path, kind, seeds):
    folder = shutil.copytree(lora(tiny(), **UNEVEN).folder, tmp_path / kind)
    if kind == "pickle":
        torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
        (folder / "adapter_model.safetensors").unlink()
    assert_safe(child, folder, {"model": tiny().folder, "lora": folder}, WEIGHTS | ADAPTER, seeds)
