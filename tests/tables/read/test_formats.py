"""Compressions, Arrow's own files and folders, and the files of other programs."""

import gzip
import io
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyarrow import dataset
from reading import read

import torch_linreg as tl
from torch_linreg.support.limits import LIMITS


@pytest.mark.parametrize("form", ["csv", "parquet", "feather"])
@pytest.mark.parametrize("codec", ["gzip", "bz2", "zstd", "lz4", "brotli"])
def test_every_compression_that_arrow_has(frame, tmp_path, form, codec):
    getattr(frame, f"to_{form}")(stream := io.BytesIO())
    path = tmp_path / ("data.br" if codec == "brotli" else "data")
    with pa.CompressedOutputStream(path, codec) as packed:
        packed.write(stream.getvalue())
    assert_array_equal(read(path)[1], read(frame)[1])


def test_a_file_that_was_packed_twice(write):
    assert read(write(gzip.compress(gzip.compress(b"x,y\n1,2\n"))))[1].tolist() == [[1, 2]]


@pytest.mark.parametrize("writer", ["to_feather", "write_ipc", "write_ipc_stream"])
def test_feather_keeps_its_types(frame, tmp_path, writer):
    getattr(frame if writer == "to_feather" else pl.from_pandas(frame), writer)(tmp_path / "a")
    terms, values = read(tmp_path / "a")
    assert terms == ["x", "k=b", "k=(missing)", "on", "flag=true"]
    assert_array_equal(values, read(frame)[1])


def test_a_damaged_feather_file(frame, write):
    frame.to_feather(stream := io.BytesIO())
    with pytest.raises(tl.InputError, match="damaged"):
        read(write(stream.getvalue()[:-40]))


@pytest.mark.parametrize("version", [114, 117, 118, 119])
def test_a_stata_file_is_named(tmp_path, version):
    pd.DataFrame({"x": [1, 2], "y": [3, 4]}).to_stata(tmp_path / "a", version=version)
    with pytest.raises(tl.InputError, match=r"is a Stata file\. Save it as CSV"):
        read(tmp_path / "a")


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"$FL2@(#) SPSS DATA FILE", "an SPSS file"),
        (bytes(12) + bytes.fromhex("c2ea8160b31411cfbd92080009c7318c181f1011"), "a SAS file"),
        (b"HEADER RECORD*******LIBRARY HEADER RECORD!!!!!!!", "a SAS file"),
        (gzip.compress(b"X\n\0\0\0\3\0\4\2\1", mtime=0), "an R data file"),
        (lzma.compress(b"x,y\n1,2\n"), "compressed with xz"),
    ],
)
def test_other_programs_files_are_named(write, content, name):
    with pytest.raises(tl.InputError, match=f"is {name}"):
        read(write(content))


@pytest.fixture
def panel(rng):
    cells = {"x": rng.normal(size=60), "year": np.repeat([2022, 2023, 2024], 20)}
    panel = pd.DataFrame(cells | {"site": np.tile(["New York", "a/b=c", None], 20)})
    return panel.assign(y=2 * panel.x + 3 * panel.year + 5 * (panel.site == "New York"))


@pytest.mark.parametrize("form", ["parquet", "feather", "csv", "polars"])
@pytest.mark.parametrize("memory", [0, LIMITS.stored_cells])
def test_the_keys_of_partitions_are_columns(panel, tmp_path, limits, form, memory):
    limits(stored_cells=memory)
    keys = ["year", "site"]
    if form == "polars":  # which stores them in the files as well
        pl.from_pandas(panel).write_parquet(tmp_path, partition_by=keys)
    else:
        layout = {"partitioning": keys, "partitioning_flavor": "hive"}
        dataset.write_dataset(pa.table(panel), tmp_path, format=form, **layout)
    (tmp_path / "_SUCCESS").touch()
    result = tl.fit_table(tmp_path, "y")
    expected = {"x": 2, "year": 3, "site=New York": 5, "site=(missing)": 0}
    assert result.model.coefficients == pytest.approx(expected, abs=1e-8)
    assert sorted(result.predict(tmp_path).prediction) == pytest.approx(sorted(panel.y))


def test_a_folder_with_tables_of_its_own_has_no_partitions(panel, tmp_path):
    panel.to_parquet(tmp_path, partition_cols="year")
    panel[:10].drop(columns="year").to_csv(tmp_path / "a.csv", index=False)
    result = tl.fit_table(tmp_path, "y")
    assert result.rows_used == 10
    assert "year=2022, year=2023, year=2024" in result.notices[0]


def with_a_stray(path, place, value=" "):
    book = openpyxl.Workbook()
    list(map(book.active.append, [["x", "y"], [1, 3], [2, 5]]))
    book.active[place] = value
    book.active["XFD1048576"].number_format = "0.0"  # a format alone is no cell
    book.create_sheet("Unused")["XFD1048576"] = 1
    book.save(path)
    return path


@pytest.mark.parametrize("place", ["Z1048576", "XFD1048575", "XFD300"])
def test_a_sheet_that_a_stray_cell_stretches_is_refused_unread(tmp_path, place):
    with pytest.raises(tl.InputError, match=f"sheet 'Sheet', reaches to {place} .*4,194,304"):
        read(with_a_stray(tmp_path / "a.xlsx", place))


@pytest.mark.parametrize(("place", "value"), [("A1048576", " "), ("XFD2", " "), ("Z99999", "end")])
def test_a_stray_cell_within_the_limit_is_no_matter(tmp_path, place, value):
    assert read(with_a_stray(tmp_path / "a.xlsx", place, value))[1].tolist() == [[1, 3], [2, 5]]


def test_a_stretched_opendocument_sheet(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>a</text:p></table:table-cell>'
    empty_rows = '<table:table-row table:number-rows-repeated="1048574"/>'
    empty_cells = '<table:table-cell table:number-columns-repeated="25"/>'
    row = "<table:table-row>{}</table:table-row>".format
    rows = row(cell) + empty_rows + row(empty_cells + cell)
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("content.xml", f'<table:table table:name="s">{rows}</table:table>')
    with pytest.raises(tl.InputError, match="reaches to Z1048576"):
        read(tmp_path / "a.ods")
