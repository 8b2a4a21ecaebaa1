// An outline's rows as data: nested, filtered, sorted and listed.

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

// Text matches anywhere in a name, and so does a regex, if the text is one.
function matcher(query) {
  let pattern = null;
  try {
    pattern = new RegExp(query, "i");
  } catch {}
  const lower = query.toLowerCase();
  return (name) => name.toLowerCase().includes(lower) || pattern?.test(name);
}

// Marks the rows that match, and keeps them and their ancestors. A subtree matches as a whole.
function filter(rows, { query, status }) {
  const matches = matcher(query);
  for (const row of rows) {
    row.named = row.parent.named || matches(row.name) || row.otherNames.some(matches);
    row.kept = row.matched = Boolean(row.named) && !row.leaves && (!status || row.status === status);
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
