// Files that the reader saves.

/** A cell of CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe. */
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${value.replace(/^(?=\s*[=+\-@＝＋－＠]|[\t\r\n])/, "'").replaceAll('"', '""')}"`;
}

/** `table` has a list for each column. Without the byte order mark, Excel garbles accents. */
function csvFile(table) {
  const columns = Object.values(table);
  const rows = columns[0].map((_, row) => columns.map((column) => column[row]));
  const lines = [Object.keys(table), ...rows].map((row) => `${row.map(csvCell).join(",")}\r\n`);
  return new Blob(["\ufeff", ...lines], { type: "text/csv" });
}

/** The file is named after `parts`, which say what it shows. */
function download(blob, parts, format) {
  const words = parts.filter(Boolean).map((part) => part.replace(/[^\p{L}\p{N}_.]+/gu, "-").replace(/^-|-$/g, ""));
  element("a", { href: URL.createObjectURL(blob), download: `${words.join("_")}.${format}` }).click();
}
