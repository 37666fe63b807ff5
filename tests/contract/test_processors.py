"""transformers' processors and tokenizers through the call cache, against the libraries themselves."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from observing import attempt, epochs, plainly
from oracle import assert_same, assert_same_calls
from PIL import Image
from torch.utils.data import DataLoader

pytestmark = pytest.mark.usefixtures("kernels", "every_result_is_worth_storing")
TEXTS = ["a cat sat on the mat", "the dog", "", "a small red dog sat on a very large cat", "the mat!", "Ünknown CAT"]
BATCHES = [[0, 1, 2], [3, 4, 5], [5, 0, 3], [1, 1, 2], [4], [2, 0, 1]]
SMALL = {"size": {"height": 32, "width": 32}}


@pytest.fixture(autouse=True)
def one_thread_for_tokens(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


def images(photos, numbers):
    paths = sorted(photos.glob("*/*"))
    return [Image.open(paths[number]).convert("RGB") for number in numbers]


def tokeniser(**options):
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.train_from_iterator(TEXTS[:5], tokenizers.trainers.BpeTrainer(special_tokens=["[PAD]", "[UNK]"]))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", **options)


@pytest.mark.parametrize("tensors", ["pt", "np", None])
@pytest.mark.parametrize("name", ["ViT", "CLIP", "Siglip", "Segformer"])
def test_an_image_processor_serves_other_batches_from_the_same_items(name, tensors, photos):
    processor = getattr(transformers, f"{name}ImageProcessor")(**SMALL)

    def calls():
        batches = [processor(images(photos, numbers), return_tensors=tensors) for numbers in BATCHES]
        return plainly([*batches, processor(images(photos, [1])[0], return_tensors=tensors)])

    assert_same_calls(calls, "image_processor", "hits")


def test_an_image_processor_follows_its_settings_and_edits_to_an_image(photos):
    def calls():
        processor, seen = transformers.ViTImageProcessor(**SMALL), []
        for mean, options in [(0.5, {}), (0.1, {}), (0.1, {"do_rescale": False}), (0.1, {"size": "wrong"})]:
            processor.image_mean, given = [mean] * 3, images(photos, [0, 1])
            for _ in range(2):
                seen.append(attempt(processor, given, return_tensors="pt", **options))
                seen.append(attempt(processor, list(map(np.array, given)), return_tensors="pt", **options))
                given[0].paste(0, (0, 0, 30, 30))
        return seen

    assert_same_calls(calls, "image_processor", "hits", rounds=4)


@pytest.mark.parametrize(
    "name, options",
    [
        ("Detr", {"size": {"shortest_edge": 32, "longest_edge": 64}}),
        ("LlavaNext", {"image_grid_pinpoints": [[32, 64], [64, 32], [96, 96]], "crop_size": 32, "size": 32}),
        ("Qwen2VL", {}),
    ],
)
def test_a_processor_that_pads_or_packs_its_batch_still_does(name, options, photos):
    processor = getattr(transformers, f"{name}ImageProcessor")(**options)
    batches = [[0, 0], [1, 1], [0, 1], [2, 1], [1, 0]]
    assert_same_calls(lambda: [plainly(processor(images(photos, each), return_tensors="pt")) for each in batches])


def test_a_subclass_of_a_processor_runs_each_time(photos):
    class Counting(transformers.ViTImageProcessor):
        def _preprocess(self, *arguments, **keywords):
            seen.append(len(arguments[0]))
            return super()._preprocess(*arguments, **keywords)

    def calls():
        seen.clear()
        return [plainly(Counting(**SMALL)(images(photos, numbers))) for numbers in BATCHES], seen.copy()

    seen = []
    assert not assert_same_calls(calls)["image_processor"]


@pytest.mark.parametrize(
    "name, settings, options, is_cached",
    [
        ("Whisper", {"chunk_length": 1}, {}, True),
        ("Whisper", {"chunk_length": 1}, {"return_attention_mask": True, "do_normalize": True}, True),
        ("Whisper", {"chunk_length": 1}, {"padding": "longest"}, False),
        ("Whisper", {"chunk_length": 1, "dither": 0.1}, {}, False),
        ("AST", {"max_length": 64}, {}, True),
    ],
)
def test_a_feature_extractor_is_cached_by_item_only_where_that_is_exact(name, settings, options, is_cached):
    extractor, rng = getattr(transformers, f"{name}FeatureExtractor")(**settings), np.random.default_rng(0)
    waves = [rng.random(4000 + 1000 * number, np.float32) for number in range(6)]

    def calls():
        batches = [[waves[number] for number in numbers] for numbers in BATCHES if len(numbers) > 1]
        return [plainly(extractor(each, sampling_rate=16_000, return_tensors="pt", **options)) for each in batches]

    assert bool(assert_same_calls(calls)["feature_extractor"]) == is_cached


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": True, "return_tensors": "pt"},
        {"padding": True, "pad_to_multiple_of": 4, "padding_side": "left", "return_special_tokens_mask": True},
        {"padding": "max_length", "truncation": True, "max_length": 5, "return_tensors": "np"},
        {"padding": True, "truncation": True, "max_length": 4, "stride": 1, "return_overflowing_tokens": True},
        {"return_offsets_mapping": True, "text_pair": TEXTS[:3]},
        {"return_tensors": "pt"},
    ],
)
def test_a_tokenizer_gives_the_same_encodings(options):
    def encode(texts):
        encoded = words(texts, **options)
        return encoded, [(each.word_ids, each.tokens, each.sequence_ids) for each in encoded.encodings]

    words = tokeniser()
    batches = [[TEXTS[number] for number in numbers] for numbers in BATCHES]
    assert_same_calls(lambda: [attempt(encode, texts) for texts in [*batches, TEXTS[0], [None]]], "tokenizer", "hits")


def test_a_tokenizer_follows_new_tokens_and_stages_and_keeps_its_dropout():
    def calls():
        words = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(saved))
        seen = [words(TEXTS)]
        words.add_tokens(["red dog"])
        seen.append(words(TEXTS))
        words.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
        seen.append(words(TEXTS))
        words.backend_tokenizer.model.dropout = 0.5
        return plainly(seen), len({tuple(words(TEXTS[3])["input_ids"]) for _ in range(30)}) > 3

    saved = tokeniser().backend_tokenizer.to_str()
    assert_same_calls(calls, "tokenizer", "hits")


@pytest.mark.slow
def test_a_collator_with_a_processor_in_workers(photos):
    words = tokeniser(extra_special_tokens={"image_token": "<image>"})
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size=28, crop_size=28), words, patch_size=14
    )

    def collate(numbers):
        prompts = [f"<image> {TEXTS[number % 6]}" for number in numbers]
        batch = processor(images=images(photos, numbers), text=prompts, padding=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(torch.rand(batch["input_ids"].shape) < 0.2, -100)
        return batch

    def job():
        return epochs(DataLoader(range(12), 3, True, num_workers=2, collate_fn=collate), 6)

    assert_same(job, "image_processor", "tokenizer", "handover")


@pytest.mark.parametrize("label", [torch.tensor([1]), np.array(1), 1])
def test_only_lists_of_plain_numbers_take_the_short_way_to_tensors(label):
    def calls():
        return attempt(lambda: transformers.BatchEncoding({"labels": [[label], [label]]}, tensor_type="pt"))

    assert bool(assert_same_calls(calls)["token_ids"]) == (type(label) is int)
