"""Tables exactly as they were published."""

import pytest

import torch_linreg as tl


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "feature", "rows", "slope"),
    [
        ("ex1data1.txt", 2, "1", 97, 1.193034),
        ("abalone.csv", 9, "2", 4177, 14.946411),
        ("Auto.data", "mpg", "horsepower", 392, -0.157845),
        ("hibbs.dat", "vote", "growth", 16, 3.060528),
        ("API_SP.POP.TOTL_DS2_en_csv_v2.csv", 2015, "2000", 262, 1.200865),
        ("co2_mm_mlo.txt", 4, "3", 752, 1.580506),
        ("F-F_Research_Data_Factors.CSV", "SMB", "Mkt-RF", 1136, 0.192469),
        ("AirQualityUCI.csv.gz", "CO(GT)", "C6H6(GT)", 7344, 0.179741),
        ("cars.csv.gz", "selling_price", "engine", 7908, 735.749),
    ],
)
def test_the_slope(reference, name, target, feature, rows, slope):
    na = [-200] * name.startswith("Air")
    result = tl.fit_table(reference(f"published/{name}"), target, features=feature, na=na)
    assert result.rows_used == rows
    assert result.model.coefficients == {feature: pytest.approx(slope, rel=1e-7, abs=1e-6)}


@pytest.mark.parametrize(
    ("name", "target", "feature", "rows"),
    [("deaths.xlsx", "Age", "Date of birth", 10), ("tec00114.tsv", "2012", "2005", 43)],
)
def test_the_rows(reference, name, target, feature, rows):
    result = tl.fit_table(reference(f"published/{name}"), target, features=feature)
    assert (result.rows_used, result.rows_dropped, result.fit.names) == (rows, 0, [feature])


@pytest.mark.parametrize(
    ("name", "target", "feature", "message"),
    [
        ("AirQualityUCI.csv.gz", "CO(GT)", "C6H6(GT)", "-200 is in 1,683 rows"),
        ("cars.csv.gz", "selling_price", "mileage", "different units.*kmpl.*km/kg"),
        ("co2_mm_mlo.txt", "average", "date", "If row 53 is no header, give skip_rows=53"),
        ("kidiq.dta", "kid_score", "mom_iq", "is a Stata file"),
    ],
)
def test_what_is_refused(reference, name, target, feature, message):
    with pytest.raises(tl.InputError, match=message):
        tl.fit_table(reference(f"published/{name}"), target, features=feature)
