import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speedtune import Config, InputError
from speedtune.planning.space import _KEYS, PRESETS, load_space, parse_space


def from_file(tmp_path, content, **keywords):
    (tmp_path / "space.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_space(tmp_path / "space.toml", keywords, 8)


@pytest.mark.parametrize("preset", sorted(set(PRESETS) - {"paper"}))
def test_presets_scale_with_the_cores(preset):
    small, large = (load_space(preset, {}, cores).num_workers for cores in (1, 64))
    assert max(small) <= 4
    assert {0, 32, 64} <= set(large)


def test_keywords_override_the_file_which_overrides_the_default(tmp_path):
    space = from_file(tmp_path, 'batch_size = 8\nnum_workers = ["cores/2", 4, "cores*3/4"]', batch_size=[64, 16, 64])
    assert (space.batch_size, space.num_workers) == ((16, 64), (4, 6))
    assert space.prefetch == load_space(None, {}, 8).prefetch


@pytest.mark.parametrize(
    "content",
    [
        b'\xef\xbb\xbfbatch_size = [8, 16]\r\nlibraries = ["torch"]\r\n',
        'batch_size =\xa0[8, 16]\rlibraries = ["torch"]',
        'Batch-Size = ["16", " 8"]\nLIBRARIES = "Torch"',
        'batch_size = "8,16"\nlibraries = ["torch"]'.encode("utf-16"),
    ],
)
def test_a_file_as_people_save_it_means_the_same(tmp_path, content):
    assert from_file(tmp_path, content) == from_file(tmp_path, 'batch_size = [8, 16]\nlibraries = ["torch"]')


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("num_worker = [1]", "'num_worker'. Did you mean 'num_workers'"),
        ("batch_size = [0]", "batch_size must be a whole number of 1 or more"),
        ("batch_size = [1.5]", "batch_size must be"),
        ("prefetch = true", "prefetch must be"),
        ("prefetch = []", "prefetch needs at least one"),
        ('num_workers = ["cores/0"]', "num_workers must be"),
        ("num_workers = 100000", "num_workers can be at most"),
        ("[batch_size]\nlow = 1", "batch_size must be"),
        ('libraries = ["fcv"]', "libraries: Unknown library 'fcv'"),
        ('layouts = ["raw"]', "layouts: Unknown layout"),
        ("prefetch = 1\nPrefetch = 2", "prefetch is given twice"),
        ("prefetch = 1\nbatch_size = 8, 16\n", "not valid TOML.*batch_size = 8, 16"),
        (f"batch_size = {list(range(1, 500))}", "combinations"),
    ],
)
def test_a_mistake_names_its_key(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        from_file(tmp_path, content)


def test_only_the_users_own_choices_bind_the_baseline():
    baseline = Config(library="torch", layout="source", batch_size=8, num_workers=3)
    assert load_space(None, {}, 2).honours(baseline)
    assert load_space(None, {"libraries": "torch,ffcv", "batch_size": 8}, 2).honours(baseline)
    assert not load_space(None, {"libraries": "ffcv"}, 2).honours(baseline)
    assert not load_space(None, {"num_workers": 0}, 2).honours(baseline)


@given(
    st.lists(st.integers(1, 1024), min_size=1), st.sampled_from(["batch_size", "num_workers", "prefetch"]), st.data()
)
def test_any_spelling_and_order_of_the_same_numbers_is_the_same_space(numbers, key, data):
    spellings = st.sampled_from(["{}", '"{}"', '" {} "', '"+{}"'])
    written = [data.draw(spellings).format(number) for number in data.draw(st.permutations(numbers))]
    name = data.draw(st.sampled_from([key, key.upper(), key.replace("_", "-")]))
    assert parse_space(f"{name} = [{', '.join(written)}]", "file", 8) == {key: tuple(sorted(set(numbers)))}


@given(st.integers(1, 256), st.integers(1, 9), st.integers(1, 9))
def test_a_share_of_the_cores_is_rounded_down_and_never_none(cores, times, over):
    ((workers,),) = parse_space(f'num_workers = "cores*{times}/{over}"', "file", cores).values()
    assert workers == 1 if cores * times < over else workers * over <= cores * times < (workers + 1) * over


VALUES = st.recursive(
    st.one_of(st.integers(), st.floats(), st.booleans(), st.text(), st.sampled_from(["cores", "torch", "source"])),
    lambda inner: st.lists(inner, max_size=4),
)


@given(st.text() | st.builds("{} = {}".format, st.sampled_from(_KEYS), VALUES.map(json.dumps)))
def test_any_text_gives_usable_values_or_an_error_that_names_the_file(text):
    try:
        values = parse_space(text, "my.toml", 8)
    except InputError as error:
        assert "my.toml" in str(error)
    else:
        for key, chosen in values.items():
            assert list(chosen) == sorted(set(chosen)) != []
            assert key in ("libraries", "layouts") or Config(library="torch", **{"batch_size": 1, key: chosen[0]})
