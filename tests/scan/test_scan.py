"""scan_targets()."""

import collections
import multiprocessing
import os
import pickle
import tracemalloc
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

import cudadbg
from cudadbg import scan_targets

pytest.importorskip("tqdm")


class Made(data.Dataset):
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        return self.make(i)


class Stream(data.IterableDataset):
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __iter__(self):
        return map(self.make, range(self.size))


def label(i):
    return 10 if i == 37 else i % 10


def pair(i):
    return torch.zeros(2), label(i)


def damaged(i):
    if i == 20:
        raise OSError("cat.jpg is truncated")
    return pair(i)


def tokens(i):
    return {"input_ids": [99] * (1 + i % 3), "labels": [-100] * (i % 3) + [label(i)]}


def pad(samples):
    rows = [torch.tensor(sample["labels"]) for sample in samples]
    return {"labels": torch.nn.utils.rnn.pad_sequence(rows, True, -100)}


def test_one_bad_label_in_50000_is_found_by_number():
    dataset = Made(50_000, lambda i: (None, 10 if i == 48_213 else i % 10))
    shuffled = data.DataLoader(dataset, batch_size=64, shuffle=True, drop_last=True)
    for report in (scan_targets(dataset, 10), scan_targets(shuffled, 10)):
        assert (report.ok, report.bad_samples, report.n_samples) == (False, [48_213], 50_000)
        assert report.histogram == dict.fromkeys(range(10), 5000) | {3: 4999, 10: 1}
        assert "1 of 50,000 samples is bad" in str(report)
        assert "sample 48213: target = 10" in str(report)
        assert "one class more" in report.hint


LABELS = [label(i) for i in range(50)]
Named = collections.namedtuple("Named", "label image weight")
SOURCES = {
    "list": lambda: LABELS,
    "generator": lambda: iter(LABELS),
    "array": lambda: np.array(LABELS, "uint8"),
    "objects": lambda: np.array(LABELS, object),
    "tensor": lambda: torch.tensor(LABELS),
    "column of a dict": lambda: {"x": None, "y": LABELS},
    "pairs": lambda: Made(50, pair),
    "pairs as lists": lambda: [list(pair(i)) for i in range(50)],
    "TensorDataset": lambda: data.TensorDataset(torch.zeros(50), torch.tensor(LABELS)),
    "stream": lambda: Stream(50, pair),
    "dict rows": lambda: Made(50, tokens),
    "detection": lambda: Made(50, lambda i: (0.5, {"boxes": [99], "labels": [label(i)]})),
    "attribute": lambda: Made(50, lambda i: types.SimpleNamespace(y=np.int32(label(i)))),
    "named tuple": lambda: Made(50, lambda i: Named(label(i), 99, 0.5)),
    "shuffled": lambda: data.DataLoader(Made(50, pair), 8, shuffle=True),
    "unbatched": lambda: data.DataLoader(Made(50, pair), None, shuffle=True),
    "weighted": lambda: data.DataLoader(
        Made(50, pair), 8, sampler=data.WeightedRandomSampler([1] * 50, 5)
    ),
    "one rank's share": lambda: data.DataLoader(
        Made(50, pair), 8, sampler=data.DistributedSampler(range(50), 4, 0)
    ),
    "batch sampler": lambda: data.DataLoader(
        Made(50, pair), batch_sampler=[range(49, 30, -1), range(31)]
    ),
    "loader of a stream": lambda: data.DataLoader(Stream(50, pair), 8),
    "padding collate": lambda: data.DataLoader(Made(50, tokens), 8, shuffle=True, collate_fn=pad),
    "time-first collate": lambda: data.DataLoader(
        Made(50, tokens), 3, collate_fn=lambda samples: {"labels": pad(samples)["labels"].T}
    ),
    "packing collate": lambda: data.DataLoader(
        Made(50, tokens), 8, collate_fn=lambda samples: {"labels": pad(samples)["labels"].ravel()}
    ),
    "zip collate": lambda: data.DataLoader(
        Made(50, pair), 2, collate_fn=lambda samples: tuple(zip(*samples, strict=True))
    ),
    "list collate": lambda: data.DataLoader(Made(50, pair), 2, collate_fn=list),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_the_samples_own_number(name):
    report = scan_targets(SOURCES[name](), 10)
    assert (report.bad_samples, report.n_bad, report.n_samples) == ([37], 1, 50)
    assert report.histogram == collections.Counter(LABELS)
    assert ("only positions" in str(report)) == ("stream" in name or name == "generator")


def test_a_sampler_that_picks_a_split_is_followed():
    def scan(indices):
        sampler = data.SubsetRandomSampler(indices)
        return scan_targets(data.DataLoader(Made(50, pair), 4, sampler=sampler), 10)

    assert (scan(np.arange(30, 45)).bad_samples, scan(range(30, 45)).n_samples) == ([37], 15)
    assert scan(range(30)).ok


def test_labels_that_the_collate_function_spoils_are_seen():
    def shift(samples):
        return {"labels": torch.tensor([y + 1 for _, y in samples])}

    report = scan_targets(data.DataLoader(Made(20, pair), 8, collate_fn=shift), 10)
    assert report.bad_samples == [9, 19]
    assert "1-based" in report.hint and report.unseen == [0]


def test_a_subset_gives_both_numbers_and_a_folder_its_file(tmp_path):
    from torchvision.datasets import ImageFolder

    for name in (".ipynb_checkpoints", "cat", "dog"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (2, 2)).save(tmp_path / name / "<b>.png")
    report = scan_targets(data.Subset(data.Subset(ImageFolder(tmp_path), [1, 2]), [1, 0]), 2)
    assert report.problems == {
        0: f"target = 2 [sample 2 of the full dataset, {tmp_path}/dog/<b>.png]"
    }
    assert "&lt;b&gt;.png" in report._repr_html_() and "<b>.png" not in report._repr_html_()


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: data.DataLoader(d, 8, shuffle=True)])
def test_a_sample_that_raises_is_reported_and_the_scan_goes_on(wrap):
    report = scan_targets(wrap(Made(50, damaged)), 10)
    assert (report.bad_samples, report.n_samples) == ([20, 37], 50)
    assert report.problems[20] == "loading it raised OSError: cat.jpg is truncated"


def test_a_stream_that_raises_says_that_it_was_cut_short():
    report = scan_targets(Stream(50, damaged), 10)
    assert (report.bad_samples, report.n_samples) == ([20], 21)
    assert "later samples were not scanned" in str(report)


def label_in_worker(i):
    assert isinstance(data.get_worker_info().dataset, Made)
    return pair(i)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_workers_are_used_and_their_failures_are_placed():
    def loader(make):
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        return data.DataLoader(Made(50, make), 8, shuffle=True, **options)

    others = set(multiprocessing.active_children())
    assert scan_targets(loader(label_in_worker), 10, key=lambda s: s[1]).bad_samples == [37]
    assert scan_targets(loader(damaged), 10).bad_samples == [20, 37]
    parent = os.getpid()
    with pytest.raises(ZeroDivisionError):
        scan_targets(loader(lambda i: (1 / (os.getpid() == parent), 0)), 10)
    assert set(multiprocessing.active_children()) <= others


def test_a_lambda_key_works_with_spawned_workers():
    loader = data.DataLoader(Made(50, pair), 8, num_workers=1, multiprocessing_context="spawn")
    assert scan_targets(loader, 10, key=lambda sample: sample[1]).bad_samples == [37]


def test_scanning_a_shuffled_loader_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    scan_targets(SOURCES["shuffled"](), 10)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, Image.fromarray])
def test_a_bad_pixel_is_placed(convert):
    masks = np.zeros((5, 4, 6), "uint8")
    masks[:, 0] = 1
    masks[3, 2, 4:] = 255
    dataset = [(None, convert(mask)) for mask in masks]
    report = scan_targets(dataset, 3)
    assert report.problems == {3: "target[2, 4] = 255 (2 of its 24 values)"}
    assert (report.histogram, report.unseen) == ({0: 88, 1: 30, 255: 2}, [2])
    assert "ignore_index=255" in report.hint
    assert scan_targets(masks, 3).problems == report.problems
    ignoring = scan_targets(dataset, 3, ignore_index=255)
    assert (ignoring.ok, ignoring.n_ignored) == (True, 2)


def test_it_agrees_with_check_targets():
    chance = np.random.default_rng(0)
    for dtype in ("bool", "int8", "uint8", "int64", "uint64", ">i4"):
        for n_classes, ignore_index in ((1, None), (5, -100), (5, 2), (300, 156), (2**63, -1)):
            rows = chance.choice([0, 1, 2, 4, 5, -1, -100, 156], (40, 2)).astype(dtype)
            expected = []
            for number, row in enumerate(rows.astype(rows.dtype.newbyteorder("="))):
                try:
                    cudadbg.check_targets(row, n_classes, ignore_index=ignore_index)
                except cudadbg.CheckError:
                    expected.append(number)
            for source in (rows, list(rows)):
                report = scan_targets(source, n_classes, ignore_index=ignore_index)
                assert report.bad_samples == expected
                assert sum(report.histogram.values()) + report.n_ignored == rows.size


@pytest.mark.parametrize(
    ("key", "make"),
    [
        (2, lambda y: (0, 99, y)),
        (0, lambda y: (y, 99)),
        ("fine", lambda y: {"label": 99, "fine": y}),
        ("kind", lambda y: types.SimpleNamespace(kind=y)),
        (lambda sample: sample.argmax(), lambda y: np.eye(11)[y]),
    ],
)
def test_a_key_picks_the_target(key, make):
    assert scan_targets(list(map(make, LABELS)), 10, key=key).bad_samples == [37]


@pytest.mark.parametrize(
    ("dataset", "options", "error", "words"),
    [
        (Made(10**9, lambda i: {"text": "", "stars": 1}), {}, TypeError, "'stars'.*key="),
        ([(0, 1, 2)], {}, TypeError, r"not an \(x, y\) pair.*key="),
        ([{"y": 1}], {"key": "z"}, TypeError, "no key 'z', only"),
        ([(0, 1)], {"key": 5}, TypeError, "IndexError"),
        ([(0, "cat")], {}, TypeError, "the text 'cat'"),
        ({"train": [], "test": []}, {}, TypeError, "one at a time"),
        (np.eye(10), {}, TypeError, "one-hot.*argmax"),
        ([(0, torch.full((10, 4, 4), 0.1))], {}, TypeError, "probabilities"),
        ("data/train", {}, TypeError, "not 'data/train'"),
        ((np.ones((3, 2)), np.ones(3)), {}, TypeError, "only the targets"),
        (None, {}, TypeError, "not None"),
        (np.int64(3), {}, TypeError, "single number"),
        ([], {}, ValueError, "no samples"),
        ([1], {"n_classes": 0}, ValueError, "at least 1"),
        ([1], {"ignore_index": 0.5}, TypeError, "ignore_index"),
    ],
)
def test_what_cannot_be_scanned_is_named(dataset, options, error, words):
    with pytest.raises(error, match=words):
        scan_targets(dataset, **{"n_classes": 10, **options})


def test_odd_targets_are_explained():
    assert scan_targets([(0, 1), (0, None), (0, 2**70)], 3).bad_samples == [1, 2]
    whole = scan_targets(torch.tensor([0.0, 2.0], dtype=torch.bfloat16), 3)
    assert whole.ok and whole.histogram == {0: 1, 2: 1} and ".long()" in str(whole)
    holes = scan_targets(np.array([1, np.nan, np.inf]), 3)
    assert holes.bad_samples == [1, 2] and "missing label" in holes.hint
    assert "ToTensor" in scan_targets([(0, torch.full((1, 4, 4), 1 / 255))], 3).hint
    assert "one-hot" in str(scan_targets(np.eye(5, dtype=int), 5))
    assert "RGB" in str(scan_targets([(0, Image.new("RGB", (4, 4), (128, 0, 64)))], 5))


@pytest.mark.parametrize("n_classes", [10, 50_000, 10**12])
def test_wild_values_give_a_bounded_report(n_classes):
    values = np.random.default_rng(0).integers(-(10**12), 10**12, 100_000)
    report = scan_targets(values, n_classes)
    bad = np.flatnonzero((values < 0) | (values >= n_classes))
    assert (report.n_bad, report.bad_samples) == (len(bad), bad[:100].tolist())
    assert len(report.histogram) <= 2001 and len(report.unseen) <= 1000
    assert sum(report.histogram.values()) + report.n_unlisted == len(values)
    assert len(str(report)) < 2000 and len(report._repr_html_()) < 40_000
    assert pickle.loads(pickle.dumps(report)) == report


def test_a_clean_scan_shows_its_counts():
    report = scan_targets([0, 0, 2, -100], 4)
    assert (report.ok, report.bad_samples, report.unseen, report.hint) == (True, [], [1, 3], None)
    assert "Classes never seen: 1, 3" in str(report) and "0: 2; 2: 1" in str(report)
    assert "never seen: 1..4, 6, 8..9\n" in str(scan_targets([0, 5, 7], 10))
    assert 'title="0: 2"' in report._repr_html_()


@pytest.mark.parametrize(
    ("make", "small"),
    [
        (lambda size: np.arange(size) * 7, 200_000),
        (lambda size: Made(size, lambda i: (0, i * 7)), 9000),
        (lambda size: data.DataLoader(Made(size, lambda i: (0, i)), 64, shuffle=True), 9000),
    ],
    ids=["array", "dataset", "shuffled loader"],
)
def test_memory_does_not_grow_with_the_dataset(make, small):
    def peak(size):
        source = make(size)
        tracemalloc.start()
        try:
            assert scan_targets(source, 10).n_samples == size
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    assert peak(4 * small) < 1.25 * peak(small)


@pytest.mark.gpu
@pytest.mark.child
def test_the_gpu_is_never_touched():
    assert scan_targets(data.DataLoader(Made(50, pair), 8, pin_memory=True), 10).bad_samples == [37]
    assert not torch.cuda.is_initialized() and cudadbg.health(timeout=60).status == "unused"
    y = torch.tensor(LABELS, device="cuda")
    for source in (y, data.TensorDataset(y, y), data.DataLoader([(0, y)]), iter([(0, [y])])):
        with pytest.raises(TypeError, match="on the GPU"):
            scan_targets(source, 10)


def test_a_datasets_text_cannot_drive_the_terminal():
    class Spoilt:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            if index:
                raise OSError("\x1b]0;title\x07\x9b2J")
            return 0, 1

    assert "OSError: ?]0;title??2J" in repr(scan_targets(Spoilt(), 3))
