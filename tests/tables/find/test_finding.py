"""Finding a table among notes, with or without a header, however its cells are set apart."""

import csv
import io
import re
from unittest.mock import patch

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reading import read

import torch_linreg as tl
from torch_linreg.tables.options import ReadOptions
from torch_linreg.tables.read.delimited import Delimited
from torch_linreg.tables.read.formats import read_table
from torch_linreg.tables.table import WantedColumns

ROWS = [[1, 3], [2, 5], [4, 9]]
BODY = "1,3\n2,5\n4,9\n"


def as_workbook(text, path):
    book = openpyxl.Workbook()
    for row in csv.reader(io.StringIO(text)):
        book.active.append([int(cell) if cell.isdecimal() else cell or None for cell in row])
    book.save(path)
    return path


@pytest.fixture(params=["csv", "padded", "workbook"])
def saved(request, write, tmp_path):
    """Text as it is, as a spreadsheet exports it, and on a sheet."""

    def save(text):
        rows = list(csv.reader(io.StringIO(text)))
        width = max(map(len, rows))
        csv.writer(padded := io.StringIO()).writerows(r + [""] * (width - len(r)) for r in rows)
        if request.param == "workbook":
            return as_workbook(text, tmp_path / "a.xlsx")
        return write(text if request.param == "csv" else padded.getvalue())

    return save


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("# Cite us, please.\n# y is in ppm\nx,y\n" + BODY, "2 rows from row 1 .*above"),
        ("y\n\nx,y\n" + BODY, "row 1 .*above"),
        ("Source,Agency\nx,y\n" + BODY, "row 1 .*above"),
        ("Variable,y\nx,y\n" + BODY, "row 1 .*above"),
        ("Variable,y\nRows,3\n\nx,y\n" + BODY, "2 rows from row 1 .*above"),
        ("Latitude,52\nLongitude,4\nHeight,7\nDepth,9\nx,y\n" + BODY, "4 rows .*above"),
        ("lat,lon,height\n52,4,7\n\nx,y\n" + BODY, "2 rows .*above"),
        ("x,y\nm,kg\n" + BODY, r"row 2 \('m kg'\), under the header"),
        ("x,y\n,kg\n" + BODY, "row 2 .*under the header"),
        ("x,y\nHow long?,How heavy?\n1/s,10^3 kg\n" + BODY, "2 rows from row 2 .*under"),
        ("x,y\n---,---\n" + BODY, "row 2 .*under the header"),
        ("x,y\n" + BODY + "Source: us\n", "row 5 .*below"),
        ("x,y\n" + BODY + "\nNotes,see over\n1) Provisional\n", "2 rows from row 6 .*below"),
        ("x,y\n1,3\n# moved, in 2020\n2,5\n#3,7\n4,9\n", "2 rows from row 3 .*as comments"),
        ("x,y\n" + BODY + "\nx,y\n6,0\n", "second table, from row 6. skip_rows=5"),
        ("x,y\n" + BODY + "Annual:\nx,y\n6,0\n", "second table, from row 5. skip_rows=5"),
        ("x,y\n" + BODY + "\na,b,c\n" + "6,0,1\n" * 9, "second table, from row 6"),
        ("x,y\n" + BODY + "\ncity,size\n" + "Leeds,large\n" * 9 + "a,1\n", "second table"),
    ],
)
def test_notes_are_skipped_with_a_notice(saved, text, notice):
    terms, values = read(path := saved(text))
    assert (terms, values.tolist()) == (["x"], ROWS)
    result = tl.fit_table(path, "y")
    assert re.search(notice, " ".join(result.notices))
    assert_allclose(result.predict(path).prediction, [3, 5, 9])


@pytest.mark.parametrize("second", ["k,2000,2015", "k,2001,2016"])
@pytest.mark.parametrize("between", ["\n", "\nWomen\n"])
def test_a_second_header_of_years_is_no_row(saved, between, second):
    text = "k,2000,2015\na,1,3\nb,2,5\nc,4,9\n" + between + second + "\na,7,0\n"
    assert read(saved(text), "2015")[1].tolist() == ROWS


def test_the_notice_on_a_second_table_says_how_to_read_it(saved):
    path = saved("x,y\n" + BODY + "\nAnnual\nx,y\n6,0\n7,1\n")
    skip = re.search(r"skip_rows=(\d+)", " ".join(tl.fit_table(path, "y").notices))[1]
    assert read(path, skip_rows=int(skip))[1].tolist() == [[6, 0], [7, 1]]


@pytest.mark.parametrize("foot", ["", "\nSource: us\nBy hand\n", "\nk,y\nc,1\nd,2\n"])
def test_the_advice_on_totals_counts_what_is_below_them(saved, foot):
    path = saved("k,y\na,1\nb,2\na,4\nTotal,7\n" + foot)
    with pytest.raises(tl.InputError, match=r"row 5.*totals") as raised:
        read(path)
    skip = int(re.search(r"skip_footer=(\d+)", str(raised.value))[1])
    assert read(path, skip_footer=skip)[1][:, -1].tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\noops,2\n" + BODY, "row 2, column 'x'"),
        ("k,y\na,unknown\nb,1\nc,2\n", "row 2, column 'y'"),
        ("k,y\na,1\nb,2\nc,unknown\n", "row 4, column 'y'"),
        ("k,y\na,1\nb,2\n\nc,unknown\nd,3\n", "row 5, column 'y'"),
        ("k,y\na,1\nb,\nc,unknown\nd,3\n", "row 4, column 'y'"),
        ("x,y\n1,3\n\nNorth\n" + BODY, "row 4, column '[xy]'"),
        ("x,y\n" + BODY + "x,y\n" + BODY, "row 5: the header comes again"),
    ],
)
def test_a_doubtful_line_among_the_rows_is_an_error(saved, text, message):
    with pytest.raises(tl.InputError, match=message):
        read(saved(text))


def test_rows_with_no_number_keep_their_places(saved):
    model = tl.fit_table({"k": list("abab"), "x": [1, 2, 3, 5], "y": [3, 5, 7, 11]}, "y")
    found = model.predict(saved("k,x\nc,\na,1\nd,\nb,2\ne,\n")).prediction
    assert_allclose(found, [np.nan, 3, np.nan, 5, np.nan])


def test_the_end_is_found_in_any_block(write, blocks_of):
    blocks_of(2**12)
    rows = "".join(f"{i},{2 * i}\n" + "# a, b\n" * (i == 2000) for i in range(3000))
    assert read(write(f"x,y\n{rows}\nAnnual\nx,y\n{rows}"))[1][:, 0].tolist() == [*range(3000)]
    with pytest.raises(tl.InputError, match="row 3003, column 'x'"):
        read(write(f"x,y\n{rows}oops,1\nThe end\n"))


@pytest.mark.parametrize("rows", range(1018, 1026))
def test_notes_may_straddle_two_blocks(write, blocks_of, rows):
    blocks_of(2**12)
    body = "a,1\nb,2\n" * (rows // 2) + "a,3\n" * (rows % 2)
    assert len(read(write(f"k,y\n{body}n,\nm,\n,end\no,\n"))[1]) == rows


def test_a_long_preamble_of_prose(write):
    prose = '# One, "two, three; four\n' * 500
    assert read(write(prose + "x\ty\n1\t3\n2\t5\n4\t9\n"))[1].tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "target", "rows"),
    [
        (BODY, "2", 3),
        ("0,1\n" + BODY, "2", 4),
        ("1,2\n" + BODY, "2", 4),
        ("1,2,3\n4,5,7\n7,9,9\n", "3", 3),
        ("2001,2005\n2002,2004\n2003,2009\n", "2", 3),
        ("M,2001\nF,1200\nM,3100\n", "2", 3),
        ("Alice,1,2\nBob,3,5\nCy,4,9\n", "3", 3),
        ("A/5 21,1,2\n34,3,5\nPC 17,4,9\n35,5,1\n36,6,0\n", "3", 5),
        ("M,1 Jan,2,1\nF,2 Jan,3,5\nM,3 Jan,4,6\n", "4", 3),
        ("water,1,2\nwater,2,5\n1HCl,3,5\n1HCl,4,9\n2KOH,5,1\n", "3", 5),
        ("?,3\n" + BODY, "2", 3),
        ("Results\n\n" + BODY, "2", 3),
        ("# Station, record\n" + BODY, "2", 3),
        ("Monthly\n" + BODY + "\nAnnual\n6,0\n", "2", 3),
    ],
)
def test_with_no_header_the_columns_are_numbered(saved, text, target, rows):
    features = str(int(target) - 1)
    result = tl.fit_table(saved(text), target, features=features)
    assert result.rows_used == rows
    assert any("named by their places" in notice for notice in result.notices)


def test_a_table_of_text_with_no_header(write):
    path = write("a,yes\nb,no\na,no\nb,yes\na,yes\n")
    assert tl.fit_table(path, "2", cost="logistic").rows_used == 5


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("2000,2015", BODY),
        ("2015,2000", BODY),
        ("2000,2015", "1990,2005\n1991,2003\n1995,2001\n"),
        ("0,1", BODY),
        (",0,1", "0,1,3\n1,2,5\n2,4,9\n"),
        ("0,1,2", "1,0,3\n2,5,5\n4,1,9\n"),
        ("0,1,2", "a,0,3\nb,5,5\na,1,9\n"),
        ("id,10,5", "1,0,3\n2,5,5\n4,1,9\n"),
        ("region,18,25", "a,0,3\nb,5,5\na,1,9\n"),
        ("k,1,2,3", "a,0,3,1\nb,5,5,2\na,1,9,4\n"),
        ("400,410,420", "1,0,3\n2,5,5\n4,1,9\n"),
        ("1/22/20,1/23/20", BODY),
        ("2019 [YR2019],2020 [YR2020]", BODY),
        ("# of rooms,y", BODY),
    ],
)
def test_a_header_of_numbers_is_still_a_header(saved, header, rows):
    *_, feature, target = header.split(",")
    result = tl.fit_table(saved(f"{header}\n{rows}"), target, features=feature)
    assert (result.rows_used, result.fit.names) == (3, [feature])


def test_the_header_can_be_declared_or_denied(saved, command):
    path = saved("10,5\n" + BODY)
    outcome = command("fit", path, "--target", "5")
    assert (outcome.code, "give --header" in outcome.err) == (1, True)
    assert command("fit", path, "--target", "5", "--header", "--json").json["rows_used"] == 3
    path = saved("Title\n2000,2015\n" + BODY)
    outcome = command("fit", path, "--target", "2")
    assert (outcome.code, "give --no-header" in outcome.err) == (1, True)
    assert command("fit", path, "--target", "2", "--no-header", "--json").json["rows_used"] == 4
    assert read(saved("x,y\n" + BODY), "2", skip_rows=1)[1].tolist() == ROWS
    with pytest.raises(tl.InputError, match=r"header is 0. Use True or False"):
        read(path, header=0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,4,5\n6,7\n8,9\n", "row 2.*too many fields: 3, where the other rows have 2"),
        ("1,2\n\n3,4,5\n6,7\n8,9\n", "row 3.*too many fields"),
        ("1,2\n\n3\n6,7\n8,9\n", "row 3.*too few fields"),
        ("3\n" + BODY, "row 1.*If it is a note, give skip_rows=1"),
    ],
)
def test_a_broken_row_with_no_header_is_not_taken_for_a_note(write, text, message):
    with pytest.raises(tl.InputError, match=message):
        read(write(text), "2")


@pytest.mark.parametrize(
    "text",
    [
        "x    y\n 1   3.0\n 2   5.0\n 4   9.\n",
        "x\ty\n1   3\n2\t5\n4 \t 9  \n",
        '"x" "y"\n"1" 1 3\n"2" 2 5\n"3" 4 9\n',
        '"x" "y"\n"a \\"b\\" c" 1 3\n"d" 2 5\n"e, f" 4 9\n',
        "x y\n1 1 3\n2 2 5\n3 4 9\n",
        "x y\nMazda 1 3\nFiat 2 5\nFord 4 9\n",
        "   x  y\n0  1  3\n1  2  5\n2  4  9\n",
        "# made by numpy\n# x y\n1.0e+00 3.0e+00\n2.0e+00 5.0e+00\n4.0e+00 9.0e+00\n",
        "Some prose, with commas, above.\n\nx y\n-- ----\n1 3\n2 5\n4 9\n\nAnd more, below.\n",
        "x y\n1,0 3,0\n2,0 5,0\n4,0 9,0\n",
        "x  y\r\n1  3\r\n2  5\r\n4  9\r\n",
    ],
)
@pytest.mark.parametrize("delimiter", [None, "space"])
def test_cells_set_apart_by_spaces(write, text, delimiter):
    terms, values = read(
        write(text), delimiter=delimiter, decimal="comma" if "1,0" in text else None
    )
    assert (terms, values.tolist()) == (["x"], ROWS)


@pytest.mark.parametrize("index", [False, True])
def test_aligned_cells_may_be_blank_or_hold_spaces(write, index):
    cities = ["New York", "Rome", "San Luis Potosí", "Rome", "New York", "San Luis Potosí"]
    frame = pd.DataFrame({"city": cities, "Body Mass": [1, 25, None, 4, 5, 6], "y": range(6)})
    terms, values = read(write(frame.to_string(index=index, na_rep="")))
    assert terms == read(frame)[0]
    assert_array_equal(values, read(frame)[1])


@pytest.mark.parametrize(
    "row", ["{},5;north;{}", "1981 Q1\t{}\t{}", "a b|{}|{}", "{},5 {},5", "a;b,{},{}", "a\t{} {}"]
)
def test_the_separator_with_no_header_to_tell_it(write, row):
    path = write("".join(row.format(x, 10 + x) + "\n" for x in (3, 1, 4)))
    assert np.floor(read(path, "2" if row == "{},5 {},5" else "3")[1]).tolist()[0] == [3, 13]


def test_a_first_word_that_repeats_is_no_index(write):
    frame = pd.DataFrame({"k": ["Old Harbour", "New Harbour", "Old Terrace"] * 2, "y": range(6)})
    assert read(write(frame.to_string(index=False)))[0] == read(frame)[0]


def test_years_over_rows_with_names(write):
    path = write('"2000" "2015"\n"a" 1 3\n"b" 2 5\n"c" 4 9\n')
    assert read(path, "2015")[1].tolist() == ROWS


@pytest.mark.parametrize("name", ["state", "the state"])
def test_aligned_columns_are_measured_far_down(write, name):
    states = ["Texas"] * 150 + ["Ohio"] * 150 + ["District Of Columbia"] * 2
    frame = pd.DataFrame({"k": "Measles", name: states, "y": range(302)})
    assert read(write(frame.to_string()))[0] == [f"{name}=ohio", f"{name}=texas"]


def test_a_single_space_may_still_be_the_delimiter(write):
    path = write('x k y\n1 "a\nb" 3\n2  5\n4  9\n')
    assert read(path, delimiter="space")[1][:, [0, -1]].tolist() == ROWS


@pytest.mark.parametrize("cells", [["Type 1", "Type 2"], ["1 234", "2 345"], ["1,5", "2,5"]])
@pytest.mark.parametrize("name", ["x", "the x"])
def test_one_column_is_not_split(write, name, cells):
    model = tl.fit_table(write(f"{name};y\n" + f"{cells[0]};1\n{cells[1]};2\n" * 2), "y")
    assert_allclose(model.predict(write("\n".join([name, *cells]))).prediction, [1, 2])


@pytest.mark.slow
@settings(max_examples=200)
@given(
    delimiter=st.sampled_from([",", ";", "\t", "|", " ", "   "]),
    has_header=st.booleans(),
    decimal_comma=st.booleans(),
    above=st.sampled_from(["", "Table 1\n\n", "# a, b; c\n#\n", "Made in 2020, by us.\n\n"]),
    below=st.sampled_from(["", "\nSource: us, them\n", "# end\n", "\nAgain\n{table}"]),
    rows=st.integers(4, 30),
    seed=st.integers(0, 2**31),
)
def test_every_layout_reads_back(
    write, delimiter, has_header, decimal_comma, above, below, rows, seed
):
    values = np.random.default_rng(seed).integers(-(10**4), 10**4, (rows, 3)) / 100
    lines = [[f"{value:.2f}" for value in row] for row in values]
    table = "".join(delimiter.join(line) + "\n" for line in [["a", "b", "y"]] * has_header + lines)
    table = table.replace(".", ",") if decimal_comma and delimiter != "," else table
    text = above + table + below.format(table=table)
    assert_array_equal(read(write(text), "y" if has_header else "3")[1], values)


def test_the_sheet_that_has_the_target_is_chosen(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    sheets = {
        "About": [["Name", "Is"], ["y", "mass"], ["x", "length"]],
        "Data": [["x", "y"], *ROWS],
    }
    for title, rows in (sheets | {"A": [["z"], [1]], "B": [["z"], [2]]}).items():
        list(map(book.create_sheet(title).append, rows))
    book.save(path)
    for result in tl.fit_table(path, "y"), tl.fit_table(path, formula="I(y) ~ x"):
        assert result.notices[0].startswith("Read sheet 'Data'")
        assert_allclose(result.predict(path).prediction, [3, 5, 9])
    with pytest.raises(tl.InputError, match=r"'z' on several sheets. Give sheet= one of: A, B"):
        read(path, "z")


def test_a_header_is_shifted_only_if_nothing_else_fits(write):
    frame = pd.DataFrame({"n": [1, 2, 3, 4], "x": [3, 1, 4, 2], "y": [6, 2, 8, 4]})
    printed = frame.assign(score=["Low risk", "High risk"] * 2).rename(columns={"n": "a"})
    result = tl.fit_table(write(printed.to_string(index=False)), "y", features="x")
    assert result.model.coefficients == {"x": pytest.approx(2)}
    with pytest.raises(tl.InputError, match="one field more than the header"):
        read(write("id\tx\ty\n1\t3\t6\t0\n2\t1\t2\t1\n"))
    notices = tl.fit_table(write("x y\n1 1 3\n2 2 5\n"), "y", features="x").notices
    assert "one name short" in notices[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("order,z,x\n#A1,5,1\n#A2,TBD,2\n#A3,7,3\n", [2, 4, 6]),
        ("id,z,w,x\na,TBD,TBD,\nb,1,1,2\nc,2,2,3\n", [np.nan, 4, 6]),
        ("id,z,x\na,1,1\nb,2,2\nc,,\nd,TBD,\n", [2, 4, np.nan, np.nan]),
        ("x,z\nND,ND\n1,2\n3,4\n", [np.nan, 2, 6]),
        ("x,z\n1,2\n2,2\n,\nND,ND\n3,4\n", [2, 4, np.nan, np.nan, 6]),
    ],
)
def test_every_row_gets_its_prediction(write, text, expected):
    model = tl.fit_table({"x": [1, 2, 3], "y": [2, 4, 6]}, "y", na="ND")
    assert_allclose(model.predict(write(text)).prediction, expected)


def test_a_model_remembers_whether_its_names_were_places(write):
    named = tl.fit_table(write("0,1,2\n2,1,0\n4,2,5\n8,4,1\n"), "0")
    assert_allclose(named.predict(write("1,2\n10,3\n20,4\n")).prediction, [20, 40])
    placed = tl.fit_table(write("1,7,2\n2,5,4\n4,1,8\n5,5,10\n"), "3")
    assert_allclose(placed.predict(write("0,1,2\n3,1,6\n")).prediction, [0, 6], atol=1e-9)


def test_columns_with_no_names_cannot_change_places(write):
    first = tl.fit_table(write("2,1,7\n4,2,5\n8,4,1\n"), "1", features="2")
    with pytest.raises(tl.InputError, match=r"has 2 columns and no header.*had 3"):
        first.predict(write("5,9\n6,1\n"))
    assert_allclose(first.predict(write(",5,9\n,6,1\n")).prediction, [10, 12])
    assert_allclose(first.predict(write("2,3\n5,9\n6,1\n"), header=True).prediction, [10, 12])
    last = tl.fit_table(write(BODY), "2")
    assert_allclose(last.predict(write("5\n6\n")).prediction, [11, 13])


def test_a_name_that_hides_a_place_gets_a_notice(write):
    result = tl.fit_table(write("Subject,1,2\na,1,2\nb,2,4\nc,3,6\n"), "2")
    assert result.model.coefficients == {"1": pytest.approx(2)}
    assert "'2' is a name in it and not a column's place" in result.notices[0]


def test_a_declared_mark_is_no_header(saved):
    assert len(read(saved("x,y\n1,2\n2,4\n\nND,ND\n4,12\n5,15\n"), na="nd")[1]) == 4
    result = tl.fit_table(saved("5,3,ND\n1,1,2\n2,4,4\n3,9,6\n"), "3", na="ND", features="1")
    assert (result.rows_dropped, result.model.coefficients) == (1, {"1": pytest.approx(2)})


def test_a_footer_that_is_given_ends_the_search_for_a_second_table(saved):
    path = saved("a,b,y\n1,1,3\n2,2,5\n\nK,Pre,\n1,2,9\n")
    assert tl.fit_table(path, "y", categorical="a,b", skip_footer=0).rows_used == 3


@pytest.mark.parametrize("units", ["-,m,K", "s,1,K", "%,1000 t,", "5s,15s,14n", "Made,30-09-2020,"])
def test_more_rows_of_units(write, units):
    assert len(read(write(f"a,b,y\n{units}\n1,2,3\n2,5,4\n3,1,9\n"))[1]) == 3


def test_a_footnote_with_a_number_is_no_row(write):
    rows = "a,1,1\nb,2,3\na,4,1\n"
    assert len(read(write(f"k,x,y\n{rows}\nSource: ONS, 2020\n1. Provisional\n"))[1]) == 3
    with pytest.raises(tl.InputError, match=r"'Source: ONS' looks like .*a note.*skip_footer=1"):
        read(write("k,y\na,1\nb,2\n\nSource: ONS, 2020\n"))


def test_the_header_among_lines_that_name_the_target(write):
    above = "Model: y = B0 + B1*x\n\nB0 -0.26 0.23\nB1 1.00 0.01\n\n"
    assert read(write(above + "Data: x y\n1 3\n2 5\n4 9\n"))[1].tolist() == ROWS
    assert read(write("x,z,y\nlength,width,y\n1,0,3\n2,1,5\n"))[0] == ["x", "z"]


CELLS = st.sampled_from(["1", "2.5", "-3", "", "NA", "a", "b", "#a", "# a", "ND", "5 p", "y"])


@pytest.mark.slow
@settings(max_examples=300)
@given(
    first=st.sampled_from(["1,2,3", "a,1,2", "#a,1,2"]),
    rest=st.lists(st.lists(CELLS, min_size=3, max_size=3).map(",".join), max_size=5),
)
def test_the_quick_look_hides_nothing_from_the_slow_one(write, first, rest):
    path = write("\n".join(["k,x,y", *[first] * 6, *rest, ""]))

    def cells():
        try:
            table = read_table(path, ReadOptions(na="ND"), WantedColumns(["y"]))
            return [batch.cells.to_pylist() for batch in table.batches]
        except tl.InputError as error:
            return str(error)

    with patch.object(Delimited, "_needs_scan", return_value=True):
        slowly = cells()
    assert cells() == slowly
