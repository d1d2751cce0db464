"""The tables of coefficients, with what to know about each term beside its name."""

from html import escape

from ...fitting.summary import Summary
from ...support.text import Grid
from ...tables.describing import text_columns
from ...tables.result import TableFit
from .writing import counted


def tables(result: TableFit, summary: Summary) -> str:
    notes = _notes(result)
    count = len(summary.grids) - ("coefficient" not in summary.grids[-1].header)
    of_terms = "".join(_table(grid, notes) for grid in summary.grids[:count])
    of_columns = "".join(
        "<h2>Columns with several terms or levels</h2>" + _table(grid, {})
        for grid in summary.grids[count:]
    )
    return of_terms + of_columns


def _notes(result: TableFit) -> dict[str, str]:
    notes = {}
    for factor in text_columns(result.model).values():
        against = f", against {factor.levels[0]}" * factor.reference
        for term, rows in zip(factor.terms, factor.counts[factor.reference :], strict=True):
            notes[term] = counted(rows, "row") + against
    terms, undetermined = result.inference().terms, result.fit.variances.undetermined
    for term in (term for term, lost in zip(terms, undetermined, strict=True) if lost):
        notes[term] = ", ".join(filter(None, ["undetermined", notes.get(term)]))
    return notes


def _table(grid: Grid, notes: dict[str, str]) -> str:
    def row(name: str, *cells: str) -> str:
        note = f"<small>{escape(notes[name])}</small>" if name in notes else ""
        kind = ' class="undetermined"' * notes.get(name, "").startswith("undetermined")
        numbers = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        return f'<tr{kind}><th scope="row"><span>{escape(name)}</span>{note}</th>{numbers}</tr>'

    titles = ["name", *grid.header[1:]]
    head = "".join(f'<th scope="col"><button>{escape(title)}</button></th>' for title in titles)
    title = f"<h3>{escape(grid.title)}</h3>" * bool(grid.title)
    footer = "".join(f"<p>{escape(line)}</p>" for line in grid.footer.splitlines())
    return f"""<div class="card terms">{title}
<label>Filter <input type="search" autocomplete="off"> <output></output></label>
<div class="scroll" tabindex="0"><table><thead><tr>{head}</tr></thead>
<tbody>{"".join(row(*cells) for cells in grid.rows)}</tbody></table></div>{footer}</div>"""
