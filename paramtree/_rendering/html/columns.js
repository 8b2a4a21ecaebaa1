// An outline's columns. Widths are in characters, and what is too long wraps: nothing is cut.

const GAP = 2;
const WIDEST_CELL = 48;
const PIECES = /(?<=[/._, ])|(?<=[a-z])(?=[A-Z])/;
const NARROWEST_TEXT = 12;
const NARROWEST_NAME = 28;

function widest(rows, measure) {
  return rows.reduce((most, row) => Math.max(most, measure(row)), 0);
}

// Text that the browser may wrap after each separator.
function breakable(text) {
  return text.split(PIECES).flatMap((piece, at) => (at ? [element("wbr", {}), piece] : [piece]));
}

// How many lines `breakable` text takes. Rows out of sight have no elements to measure.
function linesOf(text, width) {
  if (text.length <= width) return 1;
  let [lines, used] = [1, 0];
  for (const { length } of text.split(PIECES)) {
    if (used && used + length > width) [lines, used] = [lines + 1, 0];
    for (used += length; used > width; used -= width) lines++;
  }
  return lines;
}

function histogram([, , heights], width, height) {
  const steps = [...heights].map((digit, at) => {
    const level = parseInt(digit, 36);
    return `V${level ? 35 - Math.max(level, 35 / height) : 35}H${at + 1}`;
  });
  const frame = { viewBox: `0 0 ${heights.length} 35`, preserveAspectRatio: "none" };
  const shape = element("path", { d: `M0 35${steps.join("")}V35Z` });
  return element("svg", { class: "pt-histogram", width, height, ...frame }, shape);
}

// A row's names and its histogram, for a tooltip.
function details({ name, otherNames, sketch }) {
  const names = [name, ...otherNames].join("\n");
  if (!sketch) return name ? [names] : null;
  const [low, high, , sample] = sketch;
  const ends = [low, high].map((end) => element("span", {}, end));
  return [names, histogram(sketch, 240, 70), element("div", { class: "pt-ends" }, ...ends), sample];
}

// The columns after the name: what each shows, how wide it is, and how it sorts.
function columnsOf(titles, rows, total) {
  const columns = titles.map((title, at) => {
    const longest = widest(rows, (row) => row.cells[at].length);
    const numeric = rows.some((row) => row.values[at] !== null);
    const text = (row) => row.cells[at];
    const key = (row) => (numeric ? row.values[at] : text(row) || null);
    const draw = (row) => (numeric ? [text(row)] : breakable(text(row)));
    const width = Math.max(Math.min(WIDEST_CELL, longest), title.length + 1);
    return { title, numeric, style: numeric ? "pt-number" : "", width, key, text, draw };
  });
  if (rows.some((row) => row.sketch)) {
    const draw = (row) => (row.sketch ? [histogram(row.sketch, 78, 15)] : []);
    columns.push({ title: "values", width: 11, draw });
  }
  if (total) {
    const draw = ({ weight }) => {
      const share = (100 * weight) / total;
      const fill = element("rect", { width: `${share && Math.max(share, 0.6)}%`, height: 8 });
      const label = share && share < 0.05 ? "<0.1%" : `${share.toFixed(1)}%`;
      return [element("span", {}, label), element("svg", { class: "pt-bar", height: 8 }, fill)];
    };
    const key = (row) => row.weight;
    columns.push({ title: "share", width: 14, numeric: true, style: "pt-last", bar: true, key, draw });
  }
  return columns;
}

// Shares out `room`. Names get what they need, but leave a part of it for the figures beside them.
// If wrapping the text more tightly would fit every column, it is wrapped so.
function fitColumns(columns, longestName, room) {
  const spare = (widths) => room - widths.reduce((sum, width) => sum + width + GAP, 0);
  const within = (most) => columns.map(({ width, numeric, text }) => (text && !numeric ? Math.min(width, most) : width));
  const wanted = Math.min(longestName, Math.floor(0.56 * room), 40);
  const fitting = [24, 20, 16, NARROWEST_TEXT].map(within).find((widths) => spare(widths) >= wanted);
  const tight = spare(within(NARROWEST_TEXT)) >= NARROWEST_NAME ? within(NARROWEST_TEXT) : null;
  const least = fitting ?? tight ?? within(24);
  const name = Math.min(longestName, Math.max(spare(least), fitting ?? tight ? 0 : wanted, 16));
  let left = spare(least) - name;
  const widths = columns.map(({ width }, at) => {
    const more = Math.max(0, Math.min(width - least[at], left));
    left -= more;
    return Math.min(least[at] + more, Math.max(room - name - GAP, 16));
  });
  return [name, ...widths];
}
