"""Draw the pictures in docs/figures again. Needs Chromium.

python scripts/make_figures.py
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
from browser import launched
from course_figures import figures
from PIL import Image
from playwright.sync_api import Page
from sklearn.datasets import load_breast_cancer

import torch_linreg as tl
from torch_linreg import plots

FOLDER = Path(__file__).parents[1] / "docs" / "figures"


def photograph(page: Page, figure: go.Figure, name: str, width: int = 640) -> None:
    figure.update_layout(width=width, height=figure.layout.height or 380)
    page.set_content(figure.to_html(config={"displayModeBar": False}))
    page.wait_for_timeout(1500)
    page.locator(".plotly-graph-div").screenshot(path=FOLDER / f"{name}.png")


def animate(page: Page) -> None:
    """The explorer's four pictures as the descent runs: step by step at first, then faster."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "explorer.html"
        subprocess.run([sys.executable, "-m", "torch_linreg", "explore", "--out", path], check=True)
        page.goto(path.as_uri())
    page.fill("#rate", "0.15")
    page.add_style_tag(content="#paths { display: none }")
    frames = []
    for steps in [0] + [1] * 12 + [round(2 * 1.4**i) for i in range(20)]:
        page.evaluate(f"goTo(run.now.t + {steps})")
        page.wait_for_timeout(300)
        frames.append(Image.open(io.BytesIO(page.locator(".bench .grid").screenshot())))
    first, *rest = (
        frame.convert("RGB").quantize(200, Image.Quantize.FASTOCTREE) for frame in frames
    )
    pauses = [900] + [260] * (len(rest) - 1) + [2000]
    first.save(FOLDER / "descent.gif", save_all=True, append_images=rest, duration=pauses, loop=0)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    area, price = tl.load_houses()
    X, y = pd.DataFrame({"area (1000 m²)": area[:, 0]}), pd.Series(price, name="price ($10,000)")
    history = tl.train(tl.LinearModel(1), X, y, lr=0.01, epochs=100)
    with launched("chromium") as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 1000})
        photograph(page, plots.plot_fit(tl.fit(X, y).model, X, y), "fit")
        photograph(page, plots.plot_cost(history), "cost")
        photograph(page, plots.plot_surface(X, y, history), "surface")
        photograph(page, plots.plot_rates(X, y, [0.001, 0.03, 0.16, 0.18]), "rates")
        photograph(page, plots.plot_snapshots(X, y), "snapshots", width=900)
        tumours, benign = load_breast_cancer(return_X_y=True, as_frame=True)
        lasso = tl.fit((tumours - tumours.mean()) / tumours.std(), benign, cost="logistic", l1="cv")
        photograph(page, plots.plot_path(lasso), "path")
        for name, figure in figures().items():
            photograph(page, figure, name, width=900 if name == "digits" else 640)
        animate(page)


if __name__ == "__main__":
    main()
