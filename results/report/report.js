// Sort by a cell's number where its column has numbers, otherwise by its text. Blanks always go last.
const table = document.querySelector("table.sortable");
const headings = [...table.tHead.rows[0].cells];
const collator = new Intl.Collator("en", { numeric: true });

headings.forEach((heading, column) => {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    const numeric = heading.classList.contains("number");
    const key = (row) => (numeric ? row.cells[column].dataset.order : row.cells[column].textContent) || null;
    const rows = [...table.tBodies[0].rows].sort((first, second) => {
      const [a, b] = [key(first), key(second)];
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * (numeric ? Number(a) - Number(b) || 0 : collator.compare(a, b));
    });
    table.tBodies[0].append(...rows);
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  });
});
