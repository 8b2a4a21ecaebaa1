// A collapsible tree that holds every row as data, and makes elements only for those in sight.

const ROW_PIXELS = 22;
const ROWS_DRAWN = 120;
const SIGNS = { "-": "removed", "+": "added", "~": "changed" };
const byName = new Intl.Collator("en", { numeric: true }).compare;

// Rebuilds the tree from outline.py's records, which come parents first.
function unpack(records) {
  const root = { children: [] };
  const path = [root];
  const rows = records.map((record) => {
    const [depth, name, label, sign, weight, open, leaves, cells, values, sketch] = record;
    const row = { depth, name, label, sign, weight, leaves, cells, values, sketch, children: [] };
    row.open = Boolean(open);
    row.parent = path[depth];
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

function histogram([, , heights], width, height) {
  const steps = [...heights].map((digit, at) => {
    const level = parseInt(digit, 36);
    return `V${level ? 35 - Math.max(level, 35 / height) : 35}H${at + 1}`;
  });
  const frame = { viewBox: `0 0 ${heights.length} 35`, preserveAspectRatio: "none" };
  const shape = element("path", { d: `M0 35${steps.join("")}V35Z` });
  return element("svg", { class: "pt-histogram", width, height, ...frame }, shape);
}

// What each column shows, how wide it is, and how it sorts.
function columnsOf(header, rows, total) {
  const widest = (measure) => rows.reduce((most, row) => Math.max(most, measure(row)), 0);
  const names = widest((row) => 2 * row.depth + row.label.length + (row.leaves ? 14 : 5));
  const columns = [{
    title: header[0],
    width: `minmax(${Math.min(names, 34)}ch, ${Math.max(names, widest((r) => r.name.length + 5))}ch)`,
    key: (row) => row.name,
  }];
  header.slice(1).forEach((title, at) => {
    const longest = widest((row) => row.cells[at].length);
    const numeric = rows.some((row) => row.values[at] !== null);
    if (!longest) return;
    columns.push({
      title,
      numeric,
      style: numeric ? "pt-number" : "",
      width: `${Math.min(48, Math.max(longest, title.length + 1)) + 0.2}ch`,
      key: (row) => (numeric ? row.values[at] : row.cells[at] || null),
      draw: (row) => [row.cells[at]],
    });
  });
  if (rows.some((row) => row.sketch)) {
    const draw = (row) => (row.sketch ? [histogram(row.sketch, 80, 15)] : []);
    columns.push({ title: "values", width: "80px", draw });
  }
  if (total) {
    const draw = ({ weight }) => {
      const share = (100 * weight) / total;
      const fill = element("rect", { width: `${share && Math.max(share, 0.6)}%`, height: 8 });
      const label = share && share < 0.05 ? "<0.1%" : `${share.toFixed(1)}%`;
      return [element("span", {}, label), element("svg", { class: "pt-bar", height: 8 }, fill)];
    };
    const key = (row) => row.weight;
    columns.push({ title: "share", width: "minmax(120px, 1fr)", numeric: true, bar: true, key, draw });
  }
  return columns;
}

function outline(host) {
  const { header, total, rows: records } = JSON.parse(host.dataset.json);
  const { root, rows } = unpack(records);
  const columns = columnsOf(header, rows, total);
  const ends = rows.filter((row) => !row.children.length);
  const signs = Object.keys(SIGNS).filter((sign) => ends.some((row) => row.sign === sign));
  const state = { query: "", sign: "", flat: false, sort: null };
  let shown = [];
  let first = -1;

  const body = element("div", { class: "pt-rows", role: "rowgroup" });
  const head = element("div", { class: "pt-row pt-head", role: "row" }, ...columns.map(heading));
  const grid = element("div", { class: "pt-grid", role: "treegrid" }, head, body);
  const scroller = element("div", { class: "pt-scroll" }, grid);
  const status = element("output", { class: "pt-quiet" });
  const search = element("input", {
    type: "search", placeholder: "Search names (text or regex)", "aria-label": "Search names",
  });
  const flat = button({ "aria-pressed": false }, ["Flat"], () => {
    flat.setAttribute("aria-pressed", (state.flat = !state.flat));
    refilter();
  });
  const chips = signs.map((sign) => {
    const count = grouped(ends.filter((row) => row.sign === sign).length);
    const content = [element("span", { class: "pt-sign" }, sign), count];
    return button({ class: `pt-${SIGNS[sign]}`, "aria-pressed": false }, content, () => {
      state.sign = state.sign === sign ? "" : sign;
      chips.forEach((chip, at) => chip.setAttribute("aria-pressed", signs[at] === state.sign));
      refilter();
    });
  });
  const folders = [["Expand all", true], ["Collapse all", false]].map(([label, open]) =>
    button({}, [label], () => {
      for (const row of rows) row[openness()] = open;
      relist();
    }));

  function button(attributes, content, action) {
    const node = element("button", { type: "button", ...attributes }, ...content);
    node.addEventListener("click", action);
    return node;
  }

  // Clicks go from the useful order, to its reverse, to the original one.
  function heading(column) {
    const cell = element("div", { class: column.style ?? "", role: "columnheader" });
    const useful = column.numeric ? -1 : 1;
    cell.append(button(column.key ? {} : { disabled: "" }, [column.title], () => {
      const now = state.sort?.key === column.key ? state.sort.direction : 0;
      const direction = now === 0 ? useful : now === useful ? -useful : 0;
      state.sort = direction ? { ...column, direction } : null;
      for (const other of head.children) other.removeAttribute("aria-sort");
      if (direction) cell.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
      scroller.scrollTop = 0;
      relist();
    }));
    return cell;
  }

  // A search opens its own view of the tree, so clearing it brings back what was open before.
  function openness() {
    return state.query || state.sign ? "openInSearch" : "open";
  }

  function refilter() {
    const matches = matcher(state.query);
    for (const row of rows) {
      const signed = !state.sign || (row.sign === state.sign && !row.children.length);
      row.kept = row.matched = signed && Boolean(matches(row.name));
      row.openInSearch = true;
    }
    for (let at = rows.length - 1; at >= 0; at--) rows[at].parent.kept ||= rows[at].kept;
    const [found, all] = [ends.filter((row) => row.matched).length, ends.length];
    status.textContent = found < all ? `${grouped(found)} of ${grouped(all)} match` : "";
    scroller.scrollTop = 0;
    relist();
  }

  function relist() {
    const order = state.sort ? comparator(rows, state.sort) : () => 0;
    if (state.flat) {
      shown = rows.filter((row) => row.matched && !row.leaves).sort(order);
    } else {
      shown = [];
      for (const stack = [root]; stack.length; ) {
        const row = stack.pop();
        if (row !== root) shown.push(row);
        if (row !== root && !row[openness()]) continue;
        const kept = row.children.filter((child) => child.kept).sort(order);
        while (kept.length) stack.push(kept.pop());
      }
    }
    body.style.height = `${shown.length * ROW_PIXELS}px`;
    grid.setAttribute("aria-rowcount", shown.length + 1);
    first = -1;
    paint();
  }

  function paint() {
    const start = Math.max(0, 20 * Math.floor(scroller.scrollTop / ROW_PIXELS / 20) - 20);
    if (start === first) return;
    first = start;
    const focused = body.querySelector(":focus")?.closest(".pt-row").row;
    const count = Math.max(ROWS_DRAWN, Math.ceil(scroller.clientHeight / ROW_PIXELS) + 60);
    const drawn = shown.slice(start, start + count).map(draw);
    body.style.paddingTop = `${start * ROW_PIXELS}px`;
    body.replaceChildren(...drawn);
    drawn.find(({ row }) => row === focused)?.querySelector("button")?.focus({ preventScroll: true });
  }

  function draw(row) {
    const folds = row.children.length && !state.flat;
    const name = element("div", { class: "pt-name", role: "gridcell" });
    if (signs.length) name.append(element("span", { class: "pt-sign" }, row.sign));
    const twist = folds
      ? element("button", { type: "button", class: "pt-twist", "aria-label": `Fold ${row.name}` })
      : element("span", { class: "pt-twist" });
    twist.style.marginLeft = `${2 * row.depth}ch`;
    if (!state.flat) name.append(twist);
    name.append(element("span", { class: "pt-label" }, (state.flat && row.name) || row.label));
    if (row.leaves) name.append(element("span", { class: "pt-count" }, grouped(row.leaves)));
    const cells = columns.slice(1).map(({ bar, style = "", draw }) =>
      element("div", { class: bar ? "pt-share" : style, role: "gridcell" }, ...draw(row)));
    const attributes = { class: "pt-row", role: "row", "aria-level": row.depth + 1 };
    if (row.sign) attributes.class += ` pt-${SIGNS[row.sign]}`;
    if (folds) attributes["aria-expanded"] = row[openness()];
    return Object.assign(element("div", attributes, name, ...cells), { row });
  }

  body.addEventListener("click", ({ target }) => {
    const row = target.closest("[aria-expanded].pt-row")?.row;
    if (!row) return;
    row[openness()] = !row[openness()];
    relist();
  });
  search.addEventListener("input", () => {
    state.query = search.value;
    refilter();
  });
  search.addEventListener("keydown", (event) => event.stopPropagation()); // A notebook's shortcuts.
  scroller.addEventListener("scroll", paint);
  tooltip(body, ({ target }) => {
    const cell = target.closest("[role=gridcell]");
    if (!cell) return null;
    const { name, sketch } = cell.parentNode.row;
    if (cell.querySelector(".pt-histogram")) {
      const range = sketch.slice(0, 2).map((end) => element("span", {}, end));
      return [name, histogram(sketch, 240, 70), element("div", { class: "pt-ends" }, ...range)];
    }
    if (target.closest(".pt-label") && name) return [name];
    const isCut = cell.scrollWidth > cell.clientWidth;
    return isCut ? [cell.matches(".pt-name") ? name : cell.textContent] : null;
  });

  grid.style.setProperty("--columns", columns.map(({ width }) => width).join(" "));
  const nested = ends.length < rows.length ? [...folders, flat] : [];
  const tools = element("div", { class: "pt-tools" }, search, ...nested, ...chips, status);
  host.replaceChildren(tools, scroller);
  refilter();
}
