"""The explorer under a mouse and a keyboard, and on a phone."""

import pytest
from looking import (
    HOSTILE,
    ON_ITS_SIDE,
    PHONE,
    boxes,
    drawn,
    enter,
    overlap,
    overprinted,
    points,
    resize,
    values,
)

pytestmark = pytest.mark.slow


def press(page, id, *keys):
    """The value after each."""
    page.focus(f"#{id}")
    return [page.keyboard.press(key) or values(page, id.removesuffix("-slider"))[0] for key in keys]


def test_sliders_and_arrows_stop_at_round_values(visit):
    page = visit("explore", "--out")
    page.fill("#b-slider", "24.5")
    assert press(page, "b-slider", "ArrowRight") == [25]
    assert values(page, "cost", "dw", "db") == pytest.approx([733.71875, -126.7625, -37.75])
    drawn(page)
    assert list(points(page.locator("#line"), 1)[1]) == [25, 25]
    assert "0 − 0.01 × (−126.76" in page.inner_text("#update")
    assert press(page, "w-slider", "ArrowRight", "ArrowLeft", "ArrowLeft") == [0.5, 0, -0.5]
    assert press(page, "rate", "ArrowUp", "ArrowDown", "ArrowDown") == [0.012, 0.01, 0.008]
    assert page.input_value("#rate") == "0.008"
    assert press(page, "rate-slider", "End", *["ArrowLeft"] * 3) == [0.3, 0.25, 0.2, 0.15]
    enter(page, "w", "1.23")
    assert press(page, "w", "ArrowUp", "ArrowDown") == [1.5, 1]
    enter(page, "rate", "0.050")
    assert (page.input_value("#rate"), values(page, "rate")) == ("0.050", [0.05])


def test_after_going_back_the_boxes_show_the_line_that_is_drawn(visit, write):
    page = visit("explore", "--out")
    page.check("#centred-scale")
    page.select_option("#rule", "momentum")
    enter(page, "b", "25")
    page.goto(write("<meta charset=utf-8>", "other.html").as_uri())
    page.go_back()
    page.wait_for_selector("#b[data-value]")
    drawn(page)
    b = float(page.input_value("#b"))
    assert values(page, "cost") == pytest.approx([{0: 1989.96875, 25: 733.71875}[b]])
    assert float(page.input_value("#b-slider")) == b
    assert page.is_checked("#centred-scale") == (page.input_value("#rule") == "momentum") == (b > 0)


def test_the_surface_turns_during_play_keeps_its_view_and_lets_the_page_scroll(visit):
    page = visit("explore", "--out")

    def picture():
        drawn(page)
        return page.evaluate("document.querySelector('#surface canvas').toDataURL()")

    first = picture()
    page.select_option("#speed", "1")
    page.click("#play")
    page.hover("#surface")
    (box,) = boxes(page.locator("#surface"))
    page.mouse.down()
    page.mouse.move(box["left"] + 20, box["top"] + 150, steps=3)
    page.mouse.up()
    assert page.inner_text("#play") == "Pause"
    page.click("#reset")
    turned = picture()
    page.click("#step")
    assert picture() != turned
    page.click("#back")
    assert picture() == turned != first
    page.press("#surface", "Home")
    assert picture() == first
    page.press("#surface", "ArrowLeft")
    assert picture() != first

    page.hover("#surface")
    before = page.evaluate("scrollY")
    page.mouse.wheel(0, 200)
    page.wait_for_function(f"() => scrollY > {before}")


@pytest.mark.parametrize("size", [PHONE, ON_ITS_SIDE], ids=["upright", "on its side"])
def test_on_a_phone_nothing_hides_the_focused_control_or_the_cost(visit, rng, saved, size):
    name = "Gross living area above the ground, in square feet"
    x = rng.uniform(1e5, 2e5, 50)
    table = {name: x, "y": 1e3 * x + rng.normal(0, 1e7, 50)}
    page = visit("explore", saved(table), "--target", "y", "--out")
    resize(page, size)
    page.focus("#new-x")
    while not page.evaluate("document.activeElement.name === 'scale'"):
        page.keyboard.press("Shift+Tab")
        drawn(page)
        control, chart, cost = (boxes(page.locator(s))[0] for s in (":focus", ".card.line", "#now"))
        assert not overlap(control, chart)
        assert all(box["top"] >= 0 and box["bottom"] <= size["height"] for box in (control, cost))
    assert page.inner_text("#now").startswith("Step 0, cost")
    assert overprinted(page) == []
    page.click("#rates button >> nth=3")
    (status,), (chart,) = boxes(page.locator("#status")), boxes(page.locator(".card.line"))
    assert 0 < status["top"] < status["bottom"] <= size["height"]
    assert not overlap(status, chart)
    assert " ".join(page.locator("#line .xtitle tspan").all_text_contents()) == name
    lines_of_each_word = """(b) => [...b.textContent.matchAll(/\\S+/g)].map((word) => {
      const range = new Range();
      range.setStart(b.firstChild, word.index);
      range.setEnd(b.firstChild, word.index + word[0].length);
      return range.getClientRects().length;
    })"""
    for place in "#features b", "[data-name=feature]":
        assert set(page.locator(place).evaluate(lines_of_each_word)) == {1}


def test_a_large_table_on_a_phone_with_names_that_stay_text(visit, hostile_table):
    table, arguments = hostile_table
    page = visit("explore", *arguments, "--out")
    resize(page, {"width": 360, "height": 700})
    assert "sample of 600" in page.inner_text("#rows")
    assert page.locator("#features b").all_inner_texts() == [HOSTILE, f"k={max('a', HOSTILE)}"]
    assert " ".join(page.locator("#line .xtitle tspan").all_text_contents()) == HOSTILE
    enter(page, "new-x", "2")
    before = values(page, "best-prediction")
    page.check("#centred-scale")
    assert values(page, "best-prediction", "db") == pytest.approx(
        [*before, -table.iloc[:, -1].mean()]
    )
    page.check("#raw-scale")
    page.locator("#features button").nth(1).click()
    enter(page, "w", "2")
    expected = ((2 * (table.k == "a") - table.iloc[:, -1]) ** 2).mean() / 2
    assert values(page, "cost") == pytest.approx([expected], rel=1e-12)
