// Filtering and sorting the tables of terms.

const inWordOrder = new Intl.Collator("en", { numeric: true }).compare;

function textOf(row, column) {
  return column ? row.cells[column].textContent : row.querySelector("span").textContent;
}

// Of a number, a bound such as <1e-300, or a test such as F(2, 9) = 4.5.
const numberIn = (text) => Number(text.replace(/^<|^[^=]*\) = |,/g, "") || NaN);

// Cells with nothing to go by come last either way.
function sorted(rows, column, way) {
  const cells = rows.map((row) => ({ row, text: textOf(row, column) }));
  const isKnown = ({ text }) => text && text !== "–";
  const known = cells.filter(isKnown), unknown = cells.filter((cell) => !isKnown(cell));
  const numeric = column > 0 && known.every(({ text }) => !Number.isNaN(numberIn(text)));
  known.sort((a, b) => way * (numeric ? numberIn(a.text) - numberIn(b.text) : inWordOrder(a.text, b.text)));
  return [...known, ...unknown].map(({ row }) => row);
}

for (const card of document.querySelectorAll(".terms")) {
  const body = card.querySelector("tbody"), rows = [...body.rows], headings = [...card.querySelectorAll("thead th")];
  const filter = card.querySelector("input");
  filter.oninput = () => {
    const wanted = filter.value.trim().toLowerCase();
    const kept = rows.filter((row) => !row.classList.toggle("filtered", !row.cells[0].textContent.toLowerCase().includes(wanted)));
    card.querySelector("output").value = wanted ? `${kept.length} of ${rows.length}` : "";
  };
  // Up, then down, then as they were.
  headings.forEach((heading, column) => {
    heading.firstChild.onclick = () => {
      const order = { ascending: "descending", descending: null, none: "ascending" }[heading.ariaSort ?? "none"];
      for (const other of headings) other.ariaSort = other === heading ? order : null;
      body.append(...(order ? sorted(rows, column, order === "ascending" ? 1 : -1) : rows));
    };
  });
}
