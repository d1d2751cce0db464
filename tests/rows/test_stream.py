"""Data that is read a batch at a time gives the answer that it gives in memory."""

import tempfile
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from oracles import assert_same_report, conditioned, digits, exact_fit, refined_fit
from torch.utils.data import DataLoader, TensorDataset

import torch_linreg as tl
from torch_linreg.tables.read import formats


def test_batches_of_any_size_and_weight(rng, device):
    X, y, v = conditioned(rng, 90, 4, 1e8) + 5, rng.normal(size=90), rng.uniform(size=90)
    v[:10], v[50:] = 0, v[50:] * 1e3
    batches = [
        (X[a:b], y[a:b], v[a:b]) for a, b in [(0, 10), (10, 10), (10, 11), (11, 50), (50, 90)]
    ]
    result, whole = tl.fit(batches, device=device), tl.fit(X, y, weights=v)
    assert digits(result.coef, exact_fit(X, y, weights=v)[0]) > 14
    assert result.rows_used == 80
    assert_allclose([*result.stderr, result.residual_sd], [*whole.stderr, whole.residual_sd])


def test_a_shuffling_data_loader_and_a_memory_map(tmp_path):
    X, y = tl.load_houses()
    loader = DataLoader(TensorDataset(X, y), 3, shuffle=True, generator=torch.Generator())
    np.save(tmp_path / "X.npy", X)
    for result in tl.fit(loader), tl.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y):
        assert digits(result.coef, [1670 / 129]) > 14


class Source:
    """Large enough not to be kept. It counts its readings, and may change between them."""

    def __init__(self, X, y, change=lambda X, y: (X, y)):
        self.first, self.change, self.reads = (X, y), change, 0

    def __iter__(self):
        X, y = self.change(*self.first) if self.reads else self.first
        self.reads += 1
        for rows in np.array_split(np.random.default_rng(self.reads).permutation(len(y)), 37):
            yield X[rows], y[rows]


def large(condition, noise=1.0, dtype="f8"):
    rng = np.random.default_rng(0)
    X = (conditioned(rng, 250_000, 9, condition) + 1).astype(dtype)
    return X, X @ np.arange(9.0) + noise * rng.normal(size=len(X))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("condition", "noise", "reads"), [(2, 1, 1), (2, 1e-7, 2), (1e3, 1, 2), (1e7, 1, 2)]
)
def test_a_source_is_read_once_or_twice(device, condition, noise, reads):
    source = Source(*large(condition, noise))
    result = tl.fit(source, device=device)
    str(result), result.prediction_interval(np.ones(9))
    assert source.reads == reads
    exact, stderr = refined_fit(*source.first)
    found = np.append(result.intercept, result.coef)
    assert (np.abs(found - exact) <= 1e-10 * np.maximum(np.abs(exact), stderr) + 1e-13).all()
    assert_allclose(result.stderr, stderr[1:] * (10_000 / (250_000 - 10)) ** 0.5, rtol=1e-8)


@pytest.mark.parametrize("change", ["last bit", "target", "dropout", "fresh"])
def test_a_16_bit_source_may_differ_by_no_more_than_its_last_bit(change):
    torch.manual_seed(0)
    X = torch.randn(300_000, 10).bfloat16()
    y, flips = 100 + X.double().mean(dim=1) + torch.randn(len(X)), torch.rand(X.shape) < 0.5
    again = {
        "last bit": ((X.view(torch.int16) ^ flips).view(X.dtype), y),
        "target": (X, 200 - y),
        "dropout": (torch.nn.functional.dropout(X, 0.1), y),
        "fresh": (torch.randn(X.shape).bfloat16(), y),
    }[change]
    result = tl.fit(Source(X, y, lambda *_: again))
    if change == "last bit":
        assert_allclose(result.inference(robust="HC1").stderr[1:], result.stderr, rtol=0.02)
    else:
        with pytest.raises(tl.InputError, match="changed between passes"):
            result.inference(robust="HC1")


def test_a_few_rows_with_many_columns_and_targets_are_read_once(rng):
    source = Source(rng.normal(size=(200, 300)), rng.normal(size=(200, 100)))
    assert (tl.fit(source).r2, source.reads) == (pytest.approx(np.ones(100)), 1)


def test_a_small_source_is_read_once_for_everything():
    X, y = (values.numpy() for values in tl.load_houses())
    source = Source(X, y, lambda X, y: pytest.fail("read again"))
    assert str(tl.fit(source).summary(robust="HC3")) == str(tl.fit(X, y).summary(robust="HC3"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("widened", [False, True])
@pytest.mark.parametrize("condition", [2, 1e4])
def test_the_last_bit_may_differ_between_reads(rng, dtype, widened, condition):
    def jitter(X, y):
        way = rng.choice([-np.inf, np.inf], X.shape).astype(dtype)
        return np.nextafter(X.astype(dtype), way).astype(X.dtype), np.nextafter(y, np.inf)

    X, y = large(condition, dtype=dtype)
    X = X.astype(float) if widened else X
    found = tl.fit(Source(X, y, jitter)).inference(robust="HC1")
    expected = tl.fit(X, y).inference(robust="HC1")
    assert (np.abs(found.estimate - expected.estimate) < 0.01 * expected.stderr).all()
    assert_allclose(found.stderr, expected.stderr, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda X, y: (X, -y),
        lambda X, y: (X[:, ::-1], y),
        lambda X, y: (X, y[::-1]),
        lambda X, y: (X[1:], y[1:]),
        lambda X, y: (X * 1.001, y),
        lambda X, y: (X, y * np.nan),
    ],
)
def test_a_source_that_changes_is_refused_if_it_is_read_again(change):
    with pytest.raises(tl.InputError, match="changed between passes"):
        tl.fit(Source(*large(1e3), change))
    with pytest.raises(tl.InputError, match="changed between passes"):
        tl.fit(Source(*large(2), change)).inference(robust="HC1")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter([]), "empty"),
        (tl.Condensed(), "empty"),
        ([(np.ones((2, 2)), [1, 2]), (np.ones((2, 3)), [1, 2])], "disagree"),
        ([([1, 2], [1, 2]), ([3, np.nan], [1, 2])], "after 2 rows.*NaN at row 1"),
        ([], "empty"),
        (np.ones((4, 2)), "y is missing"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(tl.InputError, match=message):
        tl.fit(source)


@pytest.fixture
def table(rng):
    table = pd.DataFrame({"a": rng.normal(size=3000), "k": rng.choice(["p", "q"], 3000)})
    table["y"] = table.a + (table.k == "q") + rng.normal(size=3000)
    table = table.sort_values("y", ignore_index=True)
    table.loc[::50, "a"], table.loc[2997:, "k"] = np.nan, "late"
    return table


@pytest.fixture
def little_memory(monkeypatch, limits, tmp_path):
    def shrink():
        (tmp_path / "spill").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spill"))
        limits(stored_cells=4096, dense_design=4096, text_block=4096)

    return shrink


def write_folder(table, folder, suffix):
    folder.mkdir()
    (folder / "_SUCCESS").touch()
    getattr(table[:0], f"to_{suffix}")(folder / f"0-empty.{suffix}", index=False)
    for number, part in enumerate([table[:1000], table[1000:2990], table[2990:][["y", "k", "a"]]]):
        getattr(part, f"to_{suffix}")(folder / f"{number}.{suffix}", index=False)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "options",
    [
        ["--robust", "HC3", "--holdout", 0.1],
        ["--missing", "fill", "--l2", 0.1],
        ["--lr", 0.1, "--epochs", 9],
    ],
)
def test_a_streamed_folder_matches_one_table(
    command, table, tmp_path, little_memory, suffix, options
):
    def run(data):
        model = tmp_path / "m.safetensors"
        report = command("fit", data, "--target", "y", "--json", "--out", model, *options).json
        rows = command("predict", model, data).out.splitlines()[1:]
        return report, [float(row.split(",")[-1] or "nan") for row in rows]

    table.to_csv(tmp_path / "whole.csv", index=False)
    expected, predictions = run(tmp_path / "whole.csv")
    little_memory()
    found, streamed = run(write_folder(table, tmp_path / "parts", suffix))
    assert_same_report(found, expected, 1e-9)
    assert_allclose(streamed, predictions, atol=1e-11)
    assert not any((tmp_path / "spill").iterdir())


def test_faults_name_their_file(table, tmp_path):
    folder = write_folder(table, tmp_path / "parts", "csv")
    (folder / "3.csv").write_text("a,k,y\n1,p,2\n\n1o,p,2\n")
    with pytest.raises(tl.InputError, match=r"3\.csv, row 4, column 'a'"):
        tl.fit_table(folder, "y")
    (folder / "3.csv").write_text("a,k,y\n" + "1,p,2\n" * 6 + "6,,12\n")
    with pytest.raises(tl.InputError, match=r"3\.csv, row 8.*sum of the rows above"):
        tl.fit_table(folder, "y")
    (folder / "3.csv").write_text("a,y\n1,2\n")
    with pytest.raises(tl.InputError, match=r"3\.csv and .*disagree on columns.*'k'"):
        tl.fit_table(folder, "y")


def test_a_file_that_changes_between_passes(table, tmp_path, little_memory):
    folder = write_folder(table, tmp_path / "parts", "parquet")
    little_memory()
    result = tl.fit_table(folder, "y")
    table[:5].to_parquet(folder / "0.parquet")
    with pytest.raises(tl.InputError, match=r"0\.parquet changed between passes"):
        result.summary(robust="HC1")


class Encoder:
    def __init__(self, mode, last=4.0):
        self.mode, self.last = mode, last

    def __iter__(self):
        with self.mode():
            for x in torch.tensor([[1.0, 2.0], [3.0, self.last]]):
                yield 2 * x, 6 * x + 1, x


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("outside", [torch.enable_grad, torch.no_grad])
def test_a_source_that_yields_inside_a_mode(mode, outside):
    with outside():
        before = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        result = tl.fit(Encoder(mode))
        assert (*result.coef, result.intercept, result.r2) == pytest.approx((3, 1, 1))
        with pytest.raises(tl.InputError, match="NaN"):
            tl.fit(Encoder(mode, last=np.nan))
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("inside", [False, True])
def test_a_source_runs_in_its_own_mode_or_its_callers(mode, inside):
    def now():
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def batches(own):
        with own():
            for x in torch.arange(6.0).view(3, 2):
                seen.append(now())
                yield x, 2 * x

    with mode():
        expected, seen = now(), []
    with nullcontext() if inside else mode():
        assert tl.fit(batches(mode if inside else nullcontext)).coef == pytest.approx([2])
    assert (seen, now()) == ([expected] * 3, (True, False))


@pytest.mark.parametrize("types", ["u2 u2", "u4 u4", "u8 u8", "u2 i8", "f4 u8"])
def test_unsigned_batches(rng, types):
    X, y, v = rng.integers(0, 60_000, (2, 9, 2)), rng.integers(0, 99, (2, 9)), np.arange(9) % 3
    batches = [(X[i].astype(kind), y[i].astype(kind), v) for i, kind in enumerate(types.split())]
    result = tl.fit(batches)
    expected = exact_fit(np.vstack(X), y.ravel(), weights=np.tile(v, 2))
    assert digits(result.coef, expected[0]) > 14
    assert result.predict(batches[1][0]) == pytest.approx(X[1] @ expected[0] + expected[1])


@pytest.mark.parametrize("commas", ["x,y\n1,1\n2,2\n", "x,y\n1.5,1.5\nNA,2\n"])
@pytest.mark.parametrize("name", ["a.csv", "c.csv"])
def test_one_file_does_not_settle_the_decimals_of_another_kind(write, tmp_path, commas, name):
    write(commas, name)
    write("x;y\n1.234;1234\n951;951\n", "b.csv")
    with pytest.raises(tl.InputError, match=r"b\.csv, row 2, column 'x'.*ambiguous"):
        tl.fit_table(tmp_path, "y")
    if "." not in commas:
        assert tl.fit_table(tmp_path, "y", decimal="comma").fit.coef == pytest.approx([1])


def test_files_that_settle_differently_are_refused(write, tmp_path):
    write("x,y\n1.234,1\n2.345,2\n", "a.csv")
    write("x;y\n1,5;1\n", "b.csv")
    with pytest.raises(tl.InputError, match="different styles"):
        tl.fit_table(tmp_path, "y")


@pytest.fixture
def numbers(rng):
    table = pd.DataFrame({"a": rng.uniform(size=3000), "n": rng.integers(0, 9, 3000)})
    table.loc[[5, 6], "a"], table["f"] = [0, 1], rng.normal(size=3000).astype("f4")
    table["y"], table["v"] = table.a + table.n + rng.normal(size=3000), np.arange(3000) % 3
    table.loc[::50, "f"] = np.nan
    return table


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("options", [{}, {"weights": "v", "l2": 0.1}, {"categorical": "n"}])
@pytest.mark.parametrize("last", ["plain", "empty", "categories", "infinite"])
def test_numbers_typed_by_their_footers(
    numbers, tmp_path, little_memory, statistics, options, last
):
    numbers["last"] = {
        "plain": np.sin(numbers.index),
        "empty": np.nan,
        "categories": pd.Categorical(numbers.index % 4),
        "infinite": np.where(numbers.index == 2500, np.inf, 1.0),
    }[last]
    (folder := tmp_path / "parts").mkdir()
    for number, part in enumerate([numbers[:2000], numbers[2000:].iloc[:, ::-1]]):
        part.to_parquet(folder / f"{number}.pq", write_statistics=statistics, row_group_size=700)

    def outcome():
        try:
            found = tl.fit_table(folder, "y", **options)
        except tl.InputError as error:
            return str(error)
        return str(found), found.model.features, found.missing

    expected = outcome()
    assert ("1.pq, row 501, column 'last'" in expected) == (last == "infinite")
    little_memory()
    assert outcome() == expected


@pytest.mark.slow
def test_a_large_table_of_numbers_is_read_once(numbers, tmp_path, little_memory, monkeypatch):
    read, counts = formats._parquet_batches, []

    def counted(*arguments):
        for batch in read(*arguments):
            counts.append(len(batch))
            yield batch

    pd.concat([numbers] * 200).to_parquet(tmp_path / "numbers.parquet", index=False)
    little_memory()
    monkeypatch.setattr(formats, "_parquet_batches", counted)
    result = tl.fit_table(tmp_path / "numbers.parquet", "y")
    assert "Rows dropped: 12,000" in str(result)
    examples, *whole, checked = counts  # the first batch gives examples, and residuals to check
    assert (sum(whole), checked) == (600_000, examples)
    kept = numbers.dropna()
    assert digits(result.fit.coef, exact_fit(kept.drop(columns="y"), kept.y)[0]) > 10


def test_a_streamed_table_with_too_few_rows_says_why(numbers, tmp_path, little_memory):
    numbers.assign(a=numbers.a.where(numbers.f.isna())).to_parquet(tmp_path / "numbers.parquet")
    little_memory()
    with pytest.raises(tl.InputError, match="3,000 of 3,000 rows would be dropped"):
        tl.fit_table(tmp_path / "numbers.parquet", "y")
