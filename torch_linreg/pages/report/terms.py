"""The tables of coefficients, with what to know about each term beside its name."""

from html import escape
from itertools import compress

from ...fitting.summary import Summary
from ...support.text import Grid, counted
from ...tables.describing import text_columns
from ...tables.result import TableFit
from .writing import breakable

FEW = 12  # rows, which need no filter


def tables(result: TableFit, summary: Summary) -> str:
    """There is a grid of terms for each class that has coefficients, and may be one of columns."""
    model = result.model
    variances = result.fit.variances
    count = len(model.line.coef) - variances.has_reference
    notes = _on_levels(result)
    undetermined = set(compress(summary.table.terms, variances.undetermined))
    of_terms = (_table(grid, notes, undetermined) for grid in summary.grids[:count])
    heading = "<h2>Columns with several terms or levels</h2>"
    of_columns = (heading + _table(grid, {}, set()) for grid in summary.grids[count:])
    return "".join([*of_terms, *of_columns])


def _on_levels(result: TableFit) -> dict[str, str]:
    notes = {}
    for factor in text_columns(result.model).values():
        against = f", against {factor.levels[0]}" if factor.reference else ""
        for term, rows in zip(factor.terms, factor.counts[factor.reference :], strict=True):
            notes[term] = counted(rows, "row") + against
    return notes


def _table(grid: Grid, notes: dict[str, str], undetermined: set[str]) -> str:
    def row(name: str, *cells: str) -> str:
        kind = "undetermined" if name in undetermined else ""
        note = escape(", ".join(filter(None, [kind, notes.get(name)])))
        heading = f'<th scope="row"><span>{breakable(name)}</span> <small>{note}</small></th>'
        numbers = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        return f'<tr class="{kind}">{heading}{numbers}</tr>'

    titles = ["name", *grid.header[1:]]
    head = "".join(f'<th scope="col"><button>{escape(title)}</button></th>' for title in titles)
    hidden = "hidden" if len(grid.rows) <= FEW else ""
    title = f"<h3>{escape(grid.title)}</h3>" * bool(grid.title)
    footer = "".join(f"<p>{escape(line)}</p>" for line in grid.footer.splitlines())
    return f"""<div class="card terms">{title}
<label {hidden}>Filter <input type="search" autocomplete="off"> <output></output></label>
<div class="scroll" tabindex="0"><table><thead><tr>{head}</tr></thead>
<tbody>{"".join(row(*cells) for cells in grid.rows)}</tbody></table></div>{footer}</div>"""
