// An outline's rows as data: nested, filtered, sorted and listed.

const LONGEST_RANGE = 10000;
const byName = new Intl.Collator("en", { numeric: true }).compare;

// Rebuilds the tree from outline.py's records, which come parents first.
// A row's `leaves` counts those below it, and is 0 unless it only sums them up.
function unpack(records) {
  const root = { children: [] };
  const path = [root];
  const rows = records.map((record) => {
    const [depth, name, label, sign, weight, open, leaves, ...own] = record;
    const [cells, values, status, otherNames, sketch] = own;
    const row = { depth, name, label, sign, weight, leaves, cells, values, status, otherNames, sketch };
    Object.assign(row, { open: Boolean(open), parent: path[depth], children: [] });
    row.parent.children.push(row);
    return (path[depth + 1] = row);
  });
  return { root, rows };
}

// Turns a name as reports print it into a regex: `h.{0..2,7}.{bias,scale}` or `*.scale`.
// A star stands for any text only at the end or before a separator, since `a.*b` is a regex.
function printedName(query) {
  const literal = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const choices = (item) => {
    const [, first, last] = item.match(/^(\d+)\.\.(\d+)$/) ?? [];
    if (!first || last - first > LONGEST_RANGE) return [literal(item)];
    const number = (_, at) => String(Number(first) + at).padStart(first.length, "0");
    return Array.from({ length: last - first + 1 }, number);
  };
  const piece = (text) => {
    if (text === "*") return ".*";
    if (!/^\{.*\}$/.test(text)) return literal(text);
    // A list may hold ranges of its own, as in `{ln{1,2},w}`.
    const items = text.slice(1, -1).split(/,(?![^{]*\})/);
    return `(?:${items.flatMap((item) => (item.includes("{") ? printedName(item) : choices(item))).join("|")})`;
  };
  const braces = /(\{(?:[^{}]|\{[^{}]*\})*\}|\*(?=$|[/.]))/;
  return query.split(braces).map(piece).join("");
}

// The ways to read a query, the narrowest first. Dots alone do not make it a regex.
function readings(query) {
  const name = printedName(query);
  const wholeNumbers = `(?<!\\d(?=\\d))${name}(?!(?<=\\d)\\d)`;
  const sources = [wholeNumbers, name, ...(/[\\^$*+?([{|]/.test(query) ? [query] : [])];
  const patterns = sources.flatMap((source) => {
    try {
      return [new RegExp(source, "i")];
    } catch {
      return [];
    }
  });
  const exact = (text) => query.includes("{") && text.includes(query);
  return patterns.map((pattern) => (text) => pattern.test(text) || exact(text));
}

// Marks the rows that match, and keeps them and their ancestors. A subtree's name matches it whole.
function filter(rows, { query, status }) {
  const finds = (test) => rows.some((row) => test(row.name) || row.otherNames.some(test));
  const matches = readings(query).find(finds) ?? (() => false);
  for (const row of rows) {
    row.named = row.parent.named || matches(row.name);
    const found = row.named || row.otherNames.some(matches);
    row.kept = row.matched = found && !row.leaves && (!status || row.status === status);
    row.openInSearch = true;
  }
  for (let at = rows.length - 1; at >= 0; at--) rows[at].parent.kept ||= rows[at].kept;
}

// A subtree without a value of its own sorts by the most extreme one inside it.
function comparator(rows, { key, numeric, direction }) {
  const compare = (a, b) => direction * (numeric ? Math.sign(a - b) : byName(a, b));
  for (let at = rows.length - 1; at >= 0; at--) {
    const row = rows[at];
    row.key = key(row) ?? row.children.reduce((best, child) => {
      return best === null || (child.key !== null && compare(child.key, best) < 0) ? child.key : best;
    }, null);
  }
  return (a, b) => (a.key === null) - (b.key === null) || (a.key === null ? 0 : compare(a.key, b.key));
}

// The kept rows that no closed subtree hides, from top to bottom.
function unfolded(root, isOpen, order) {
  const shown = [];
  for (const stack = [root]; stack.length; ) {
    const row = stack.pop();
    if (row !== root) shown.push(row);
    if (row !== root && !isOpen(row)) continue;
    const kept = row.children.filter((child) => child.kept).sort(order);
    while (kept.length) stack.push(kept.pop());
  }
  return shown;
}
