"""A table as people save it reads the same as the clean one, or gets a message naming the cause."""

import csv
import datetime as dt
import gzip
import io
import re
import zipfile

import numpy as np
import openpyxl
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reading import read

import torch_linreg as tl

EPOCH = dt.date(1970, 1, 1)


def first_column(write, cells, **options):
    rows = "".join(f'"{cell}"\t{i}\n' for i, cell in enumerate(cells))
    return read(write("x\ty\n" + rows), **options)[1][:, 0].tolist()


FORMS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "decimal_comma": st.booleans(),
        "thousands": st.sampled_from(["", ",", " ", "\xa0", "'"]),
        "sign": st.sampled_from(["{}", "${}", "{} €", "{}%"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        "newline": st.sampled_from(["\n", "\r\n", "\r"]),
        "above": st.sampled_from(["", "sep={d}\n", "Report\n\n", "\nReport{d}{d}{d}\n{d}{d}{d}\n"]),
        "gap": st.sampled_from(["", "\n", "  \n", "{d}{d}{d}\n", "{d}\n"]),
        "case": st.sampled_from([str, str.upper, " {} ".format]),
        "mark": st.sampled_from(["", "NA", "N/A", "?", "NaN", "null", "#N/A"]),
        "date": st.sampled_from(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%B %d, %Y"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "gzip": st.booleans(),
    }
)


@pytest.mark.slow
@settings(max_examples=300)
@given(form=FORMS, rows=st.integers(6, 40), seed=st.integers(0, 2**31))
def test_every_form_reads_back_the_same(write, form, rows, seed):
    rng, levels = np.random.default_rng(seed), ["NA", "Süd", "west, far"]
    x, y = rng.integers(-(10**8), 10**8, (2, rows)) / 100
    kinds = np.r_[0, 1, 2, rng.integers(0, 3, rows - 3)]
    days = np.r_[19_753, rng.integers(0, 30_000, rows - 1)]  # the first is the 31st of a month

    def number(value):
        point, group = ",." if form["decimal_comma"] else ".,"
        marks = {".": point, ",": group if form["thousands"] == "," else form["thousands"]}
        return form["sign"].format(f"{value:,.2f}".translate(str.maketrans(marks)))

    def line(cells):
        text = io.StringIO()
        dialect = {"delimiter": form["delimiter"], "quoting": form["quoting"]}
        csv.writer(text, lineterminator="\n", **dialect).writerow(cells)
        return text.getvalue()

    gap = form["gap"].format(d=form["delimiter"])
    text = form["above"].format(d=form["delimiter"]) + line(
        map(form["case"], ["x", "é", "on", "y"])
    )
    for i in range(rows):
        level = (form["case"] if i % 2 else str)(levels[kinds[i]])
        date = (EPOCH + dt.timedelta(int(days[i]))).strftime(form["date"])
        cells = [form["mark"] if i == 4 else number(x[i]), level, date, number(y[i])]
        text += line(cells) + gap * (i in (2, rows - 1))
    content = text.replace("\n", form["newline"]).encode(form["encoding"])

    terms, values = read(write(gzip.compress(content) if form["gzip"] else content))
    assert terms == ["x", "é=süd", "é=west, far", "on"]
    assert_array_equal(values, np.delete(np.c_[x, kinds == 1, kinds == 2, days, y], 4, axis=0))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", "2.500"], [1.234, 2.5]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "2.5"], [1234, 2.5]),
        (["$1,234", "12"], [1234, 12]),
        (["(1,200.50)", "−3", "4-", "-$5", "+.5e1"], [-1200.5, -3, -4, -5, 5]),
        (["12,34,567", "1"], [1234567, 1]),
        (["12.5%", "0", "3 %"], [12.5, 0, 3]),
        (["1970-01-02T12:00:00Z", "1970-01-02 18:00+06:00", "1970-02"], [1.5, 1.5, 31]),
        (["1/13/70 12:00 AM", "1/2/70 6:00 PM", "Feb 1970", "3-Jan-70"], [12, 1.75, 31, 2]),
        (
            ["0001-01-01", "0069-01-01", "1 Jan 0001", "1-Jan-01"],
            [-719162, -694325, -719162, 11323],
        ),
        (["1/1970", "02/1970", "12/1969"], [0, 31, -31]),
    ],
)
def test_cells(write, cells, expected):
    assert first_column(write, cells) == expected


def test_options_settle_what_is_ambiguous(write):
    assert first_column(write, ["1,234", "5"], decimal="point") == [1234, 5]
    assert first_column(write, ["1,234", "5"], decimal="comma") == [1.234, 5]
    assert first_column(write, ["01/02/1970", "01/01/1970"], dates="day-first") == [31, 0]
    assert first_column(write, ["01/02/1970", "01/01/1970"], dates="month-first") == [1, 0]
    assert read(write("x;y\n1.234;0,5\n2.000;1\n"))[1].tolist() == [[1234, 0.5], [2000, 1]]
    assert read(write("ž y\n1 2\n".encode("cp852")), encoding="cp852", delimiter="space")[0] == [
        "ž"
    ]
    footed = write("a,b\nx,y\n1,2\n3,4\nTotal,6\n\nSource: us\n")
    assert read(footed, skip_rows=1, skip_footer=2)[1].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("last", "value"),
    [("2.5", 2.5), ('"1,234.5"', 1234.5), ("7 €", 7)],
    ids=["decimal", "grouped", "€"],
)
def test_a_column_is_typed_from_all_its_rows(write, blocks_of, last, value):
    blocks_of(2**16)
    text = "x,y\n" + "".join(f"{i},1\n" for i in range(60_000)) + f"{last},1\n"
    assert_array_equal(read(write(text.encode("cp1252")))[1][:, 0], [*range(60_000), value])


def test_late_evidence_changes_how_early_blocks_read(write, blocks_of):
    blocks_of(2**12)
    terms, values = read(write("x;k;y\n" + "1.250;01;1\n" * 2000 + "0,5;b;2\n" * 3000 + "1;1;3\n"))
    assert terms == ["x", "k=b"]
    assert values[[0, 2000, -1]].tolist() == [[1250, 0, 1], [0.5, 1, 2], [1, 0, 3]]


def test_rows_are_numbered_as_in_the_file_across_blocks(write, blocks_of):
    blocks_of(2**12)
    text = "Title\n\nx,k,y\n" + '1,"two\nlines",2\n\n,,\n' * 1000 + "oops,a,3\n1,a,2\n"
    with pytest.raises(tl.InputError, match="row 4004, column 'x'"):
        read(write(text))


@pytest.mark.parametrize(
    "text",
    [
        ",x,y\n0,1,2\n1,3,5\n",
        '"","x","y"\n"a",1,2\n"b",3,5\n',
        "x,y,\n1,2,\n3,5,\n",
        "x,y\n1,2,\n3,5,\n",
        "# made today\n# by us\nx,y\n1,2\n3,5",
        "x, y\n1, 2\n3, 5\n",
        '"x", "y"\n1, 2\n3, 5\n',
        'x,y,at\n1,2,"12 Main St\nSpringfield, IL, US"\n3,5,"12 Main St\nSpringfield, IL, US"\n',
        '"x"\t"y"\t"z"\n"1"\t1\t2\t\n"2"\t3\t5\t\n',
        '"x","y"\n"a",1,2\n"b",3,5\n',
        '"x","y"\n"1","2",\n"3","5",\n',
        "x,empty,y\n1,,2\n3,NA,5\n",
    ],
)
def test_layouts(write, text):
    terms, values = read(write(text))
    assert (terms, values.tolist()) == (["x"], [[1, 2], [3, 5]])


@pytest.mark.parametrize("form", ["parquet", "xlsx", "pandas", "polars", "stdin"])
def test_other_formats(frame, tmp_path, monkeypatch, form):
    frame.to_csv(tmp_path / "csv")
    frame.to_parquet(tmp_path / "parquet")
    frame.to_excel(tmp_path / "a.xlsx", startrow=2, startcol=1, index=False)
    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "parquet").read_bytes()))
    )
    sources = {"pandas": frame, "polars": pl.from_pandas(frame), "stdin": "-"}
    terms, values = read(sources.get(form, tmp_path / form.replace("xlsx", "a.xlsx")))
    assert terms == ["x", "k=b", "k=(missing)", "on", "flag=true"]
    assert_allclose(values[:2], [[1.5, 1, 0, 19753, 1, 1], [1.234, 0, 1, 10956, 0, 3]])
    assert_array_equal(values, read(tmp_path / "csv")[1])


@pytest.mark.parametrize("form", ["csv", "parquet", "excel"])
def test_any_format_may_be_gzipped_in_several_members(frame, write, form):
    getattr(frame, f"to_{form}")(stream := io.BytesIO(), index=False)
    content = stream.getvalue()
    found = read(write(gzip.compress(content[:50]) + gzip.compress(content[50:])))
    assert_array_equal(found[1], read(frame)[1])


@pytest.mark.parametrize("in_a_folder", [False, True])
def test_an_encoding_that_is_not_unicode_is_named(command, write, tmp_path, in_a_folder):
    text = "k,y\nKraków,1\nŁódź,3\nKraków,1\n"
    write("k,y\nGdynia,2\n", "a.csv")
    write(text.encode("cp1250"), "c.csv")
    data = write(text.encode("cp1250")).parent if in_a_folder else tmp_path / "c.csv"
    result = tl.fit_table(data, "y")
    for notices in result.notices, result.predict(data).notices:
        assert [("cp1252" in notice, "encoding=" in notice) for notice in notices] == [(True, True)]
    assert result.notices[0].startswith("c.csv, data.csv: ") == in_a_folder
    assert "cp1252" in command("gradcheck", data, "--target", "y").err
    told = tl.fit_table(data, "y", encoding="cp1250")
    assert (told.fit.names[-1], told.notices) == ("k=Łódź", [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("level", ["Łódź", "€5\u200b off", "Ã", "東京"])
@pytest.mark.parametrize("block", [2**12, 2**12 + 1, 2**12 + 2])
def test_unicode_is_known_wherever_a_block_ends(write, blocks_of, encoding, level, block):
    blocks_of(block)
    text = "k,y\n" + "a,0\n" * 1022 + f"bb{level},1\n" * 2
    result = tl.fit_table(write(text.encode(encoding)), "y", skip_footer=0)
    assert (result.fit.names, result.notices) == (["k=bb" + level.replace("\u200b", "")], [])


def test_sheets(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    for title, rows in {"One": [[1.234, 2], ["NA", 3]], "Two": [[5, 6], [], ["5o", 7]]}.items():
        sheet = book.create_sheet(title)
        for row in [["Title"], [], ["x", "y"], *rows]:
            sheet.append(row)
    book.save(path)
    assert read(path)[1].tolist() == [[1.234, 2]]
    assert "Two" in tl.fit_table(path, "y").notices[0]
    with pytest.raises(tl.InputError, match=r"book.xlsx, sheet 'Two', row 6, column 'x': '5o'"):
        read(path, sheet="two")
    with pytest.raises(tl.InputError, match="One, Two"):
        read(path, sheet="Three")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('y,k\n1,a\n2,"b\n3,c\n4,d\n', "row 3, column 'k': an unclosed quote"),
        ('y,k\n1,a\n2,"b\n3,"c"\n4,d\n', "row 3, column 'k': an unclosed quote"),
        ('k,y\na,1\n"b,2\nc,3\n', "row 3, column 'k': an unclosed quote"),
        ('y,k\n1,"a\n2,b\n3,c"\n4,d\n', "row 2, column 'k': an unclosed quote"),
        ('y,j,k\n1,a,a\n2,b,"b\n', "row 3, column 'k': an unclosed quote"),
        ('y,j,k\n1,"a,a\n2,b",b\n3,c,c\n', "row 2, column 'j': an unclosed quote"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "row 3, column 3: too many fields"),
        ("x,z,y\n1,2,3\n3,4\n6,7,8\n", "row 3, column 'y': too few fields"),
        ("x,y\n1100,2\n12o0,4\n1300,5\n", "row 3, column 'x': '12o0' is not a number"),
        (
            "x,y\n" + "".join(f"{i},1\nn/k,2\nn/k,3\n" for i in range(12)),
            "row 3, column 'x': 'n/k'",
        ),
        ("x,y\n1,2\n-inf,4\n", "row 3, column 'x': '-inf' is not a finite number"),
        ("x,y\n1,2\n1e999,4\n", "row 3, column 'x': .* is not a finite number"),
        ("x, x ,y\n1,2,3\n", "columns 1 and 2 have the duplicate name 'x'"),
        ("x,,y\n1,2,3\n", "column 2 has values but no name"),
        ("1,2\n3,4\n", "columns are '1', '2'.*give --header"),
        ("x,y\n01/02/2024,1\n03/04/2024,2\n", "row 2, column 'x'.*ambiguous.*--dates"),
        ("x,y\n13/02/2024,1\n02/13/2024,2\n", "row 3, column 'x'.*different styles"),
        ("x,y\n2023-02-28,1\n2023-02-29,2\n2023-03-01,3\n", "row 3.*'2023-02-29' is not a date"),
        ("x,y\n1/31/65,1\n1/31/72,2\n", "two-digit years would run from 1972 to 2065"),
        ("x,y\n1/1000,1\n1/2000,2\n", "row 2, column 'x': '1/1000' is not a date.*--categorical"),
        ('x,y\n5,1\n"1,234",2\n', "row 3, column 'x': '1,234' is ambiguous.*--decimal"),
        ("x;y\n5;1\n1.234;2\n", "row 3, column 'x': '1.234' is ambiguous"),
        ("x;y\n1,5;1\n2.5;2\n", "row 3, column 'x'.*different styles"),
        ("x,y\n$5,1\n€6,2\n", "row 3, column 'x'.*different units"),
        ("x,y\n50%,1\n0.5,2\n", "row 3, column 'x'.*different units"),
        ("k,y\na,1\nb,2\nTotal,3\n,\n", "row 4, column 'k': 'Total'.*--skip-footer 1"),
        ("k,y\na,1\n" + "b" * 100_001 + ",2\n", "row 3, column 'k'.*limit of 100,000"),
        ("k,y\na,1\n" + "b" * 9_000_000 + ",2\n", "row 3.*limit of 100,000"),
        ("x,y\n" + "1,2\n2,5\n" * 4 + "12,28\n", "row 10, column 'y'.*sum of the rows above"),
        ("x,y\n950,1\n1.200,2\n", "row 3, column 'x': '1.200' is ambiguous"),
        ("x,y\n€1.201,1\n€2.345,2\n", "row 2, column 'x'.* is ambiguous"),
        ('k,y\na,0\n",1\n",2\nb,4\n', "row 3, column 'k': an unclosed quote"),
        ("x,y\n0x1F,1\n2,2\n", "row 2, column 'x': '0x1F' is not a number"),
        ("x,y\n" + "1,2\n" * 200 + "0x1F,1\n", "row 202, column 'x': '0x1F' is not a number"),
        ('x,y\n1,1\n2,2\n"1,2",5\n3,3\n', "row 4, column 'x'.*list of choices.*--categorical"),
        ("x\tz\ty\n1\t3\t1\n2\t1,3\t2\n2,1\t1\t5\n", "row 4, column 'x'.*list of choices"),
        ('"x","y","z"\n"a",1,2,\n"b",3,5,\n', "one field more than the header"),
        ('"id","x","y"\n"100",1,2,\n"101",3,5,\n', "one field more than the header"),
        ('x,y\n1,1\n"1,2",2\n"1,3",5\n"2,3",3\n4,1\n', "row 3, column 'x'.*list of choices"),
        ('x,y\n0,1\n1,2\n"0,1",5\n', "row 4, column 'x'.*list of choices"),
        ("x,y\n2001-02,1\n2002-03,2\n2003-04,3\n", "column 'x'.*span of two years"),
        ("", "empty"),
        ("x,y\n", "empty"),
        ("x,y\n,\n", "empty"),
        (b"\x81\x8d\x8f\x90\x9d", "is not text"),
        (gzip.compress(b"x,y\n1,2\n" * 99, mtime=0)[:-9], "damaged"),
        (b"PAR1 and no more", "damaged"),
        (b"PK\x03\x04 and no more", "not a workbook"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_faults_name_the_file_the_place_and_the_cause(command, write, content, message):
    outcome = command("fit", write(content), "--target", "y")
    assert outcome.code == 1
    assert re.search(f"data.csv.*{message}", outcome.err)
    in_python = message.replace("--skip-footer ", "skip_footer=").replace("--", "")
    with pytest.raises(tl.InputError, match=f"data.csv.*{in_python}") as raised:
        read(write(content))
    assert " --" not in str(raised.value)


def test_cells_merged_down_hold_the_top_value(tmp_path):
    book = openpyxl.Workbook()
    rows = [["k", "x", "y"], [], ["a", 1, 1], [None, None, 2], ["b", 2, 3], [None, 5, 4]]
    for row in [[], *rows, [None, None, 5], ["b", 7, 6], [], ["a", None, 7]]:
        book.active.append([None, *row])
    for merged in ["B2:B3", "B4:B5", "C4:C5", "B6:B8", "C7:C8", "B9:B10", "C9:C10", "D9:D10"]:
        book.active.merge_cells(merged)
    book.save(tmp_path / "a.xlsx")
    expected = [[0, 1, 1], [0, 1, 2], [1, 2, 3], [1, 5, 4], [1, 5, 5], [1, 7, 6]]
    assert read(tmp_path / "a.xlsx")[1].tolist() == expected


def test_shutter_speeds_are_not_months():
    table = {"x": ["1/1000", "1/2000", "1/4000"] * 2, "y": [0, 1, 2] * 2}
    assert tl.fit_table(table, "y").fit.names == ["x=1/2000", "x=1/4000"]


def test_a_comma_between_small_numbers_is_a_decimal_on_any_other_evidence(write):
    assert first_column(write, ["1", "1,5", "2", "2,5"]) == [1, 1.5, 2, 2.5]
    assert first_column(write, ["1", "2", "1,2", "0,5"]) == [1, 2, 1.2, 0.5]
    assert first_column(write, ["1", "2", "1,2"], decimal="comma") == [1, 2, 1.2]
    for text in "x;y\n1;1\n2;2\n1,2;3\n", "x\ty\n1\t0,5\n2\t2\n1,2\t3\n":
        assert read(write(text))[1][:, 0].tolist() == [1, 2, 1.2]


@pytest.mark.parametrize("span", [1, 2])
def test_an_opendocument_sheet_is_refused_only_with_merged_cells(tmp_path, span):
    def row(*cells):
        return "<table:table-row>" + "".join(cells) + "</table:table-row>"

    def cell(text, rows=1):
        attributes = f'office:value-type="string" table:number-rows-spanned="{rows}"'
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    rows = row(cell("y"), cell("k")) + row(cell(1), cell("a", span)) + row(cell(3))
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="s">{rows}</table:table>')
    if span == 1:
        assert read(tmp_path / "a.ods")[1].tolist() == [[0, 1], [1, 3]]
    else:
        with pytest.raises(tl.InputError, match=r"merged downward.*\.xlsx"):
            read(tmp_path / "a.ods")
