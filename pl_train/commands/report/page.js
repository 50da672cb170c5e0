const all = selector => [...document.querySelectorAll(selector)];
const rows = all("tbody tr"), lines = all("g[data-run]"), boxes = all("tbody input");

document.addEventListener("mouseover", event => {
  const run = event.target.closest("[data-run]")?.dataset.run;
  const drawn = run !== undefined && boxes[run].checked;
  for (const item of [...rows, ...lines]) item.classList.toggle("lit", item.dataset.run === run);
  for (const line of lines) line.classList.toggle("dim", drawn && line.dataset.run !== run);
});

document.addEventListener("change", event => {
  if (event.target.closest("th")) for (const box of boxes) box.checked = event.target.checked;
  for (const line of lines) line.classList.toggle("off", !boxes[line.dataset.run].checked);
});

for (const line of lines) {
  const title = document.createElementNS(line.namespaceURI, "title");
  title.textContent = rows[line.dataset.run].dataset.name;
  line.append(title);
}

for (const header of all("th")) header.querySelector("button").addEventListener("click", () => {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of all("th")) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const text = row => row.cells[header.cellIndex].textContent;
  const unset = row => ["-", "?"].includes(text(row));
  const order = header.classList.contains("number")
    ? (a, b) => parseFloat(a.replaceAll(",", "")) - parseFloat(b.replaceAll(",", ""))
    : new Intl.Collator("en", {numeric: true}).compare;
  const sorted = [...rows].sort((a, b) => unset(a) - unset(b) || sign * order(text(a), text(b)));
  document.querySelector("tbody").append(...sorted);
});
