// A collapsible tree that holds every row as data, and makes elements only for those in sight.
// The focus stays on the tree itself, since rows come and go as it scrolls.

const LINE_PIXELS = 18;
const ROW_PADDING = 4;
const HEAD_PIXELS = 22;
const ROWS_DRAWN = 120;
const SIGNS = { "~": "pt-changed", "-": "pt-removed", "+": "pt-added", "": "" };

function outline(host) {
  const { header, total, legend, rows: records } = JSON.parse(host.dataset.json);
  const { root, rows } = unpack(records);
  const columns = columnsOf(header.slice(1), rows, total);
  const own = rows.filter((row) => !row.leaves);
  const signed = rows.some((row) => row.sign);
  const state = { query: "", status: "", flat: false, sort: null, current: null };
  let [shown, tops, first, indent] = [[], [0], -1, 2];

  const body = element("div", { class: "pt-rows", role: "rowgroup" });
  const headings = [{ title: header[0], style: "pt-name", key: (row) => row.name }, ...columns];
  const head = element("div", { class: "pt-row pt-head", role: "row" }, ...headings.map(heading));
  const grid = element("div", { class: "pt-grid" }, head, body);
  const scroller = element("div", { class: "pt-scroll", role: "treegrid" }, grid);
  const ruler = element("div", { class: "pt-ruler" }, element("div", {}));
  const count = element("output", { class: "pt-quiet" });
  // After Back, a browser would fill the box again without telling the script.
  const search = element("input", {
    type: "search", autocomplete: "off",
    placeholder: "Search (a name or a regex)", "aria-label": "Search names",
  });
  const flat = button({ "aria-pressed": false }, ["Flat"], () => {
    flat.setAttribute("aria-pressed", (state.flat = !state.flat));
    refilter();
  });
  const folders = [["Expand all", true], ["Collapse all", false]].map(([label, open]) =>
    button({}, [label], () => {
      for (const row of rows) row[openness()] = open;
      relist();
    }));
  const chips = Object.keys(SIGNS).flatMap((sign) => {
    const statuses = own.filter((row) => row.sign === sign).map((row) => row.status);
    // Capitals sort first, and so "NaN or Inf" leads.
    return [...new Set(statuses)].filter(Boolean).sort().map((status) => {
      const label = `${status} ${grouped(statuses.filter((other) => other === status).length)}`;
      const mark = sign && element("span", { class: "pt-sign" }, sign);
      const chip = button({ class: SIGNS[sign], title: legend[sign] ?? "" }, [mark, label], () => {
        state.status = state.status === status ? "" : status;
        refilter();
      });
      return Object.assign(chip, { status });
    });
  });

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
    cell.addEventListener("focusin", () => cell.scrollIntoView({ block: "nearest", inline: "nearest" }));
    return cell;
  }

  // A search opens its own view of the tree, so clearing it brings back what was open before.
  function openness() {
    return state.query || state.status ? "openInSearch" : "open";
  }

  function folds(row) {
    return row.children.length > 0 && !state.flat;
  }

  function label(row) {
    return (state.flat && row.name) || row.label;
  }

  function refilter() {
    state.query = search.value.trim();
    filter(rows, state);
    for (const chip of chips) chip.setAttribute("aria-pressed", chip.status === state.status);
    const found = own.filter((row) => row.matched).length;
    const filtered = state.query || state.status;
    count.textContent = filtered ? `${grouped(found)} of ${grouped(own.length)} match` : "";
    scroller.scrollTop = 0;
    relist();
  }

  function relist() {
    const order = state.sort ? comparator(rows, state.sort) : () => 0;
    shown = state.flat
      ? own.filter((row) => row.matched).sort(order)
      : unfolded(root, (row) => row[openness()], order);
    scroller.setAttribute("aria-rowcount", shown.length + 1);
    layOut();
  }

  // Sets the columns' widths, and from them the height and the place of each row.
  function layOut() {
    const character = ruler.firstChild.getBoundingClientRect().width / 10;
    const room = scroller.clientWidth ? Math.floor(scroller.clientWidth / character) - 2 : 160; // Or it is hidden.
    indent = room < 70 ? 1 : 2;
    const margin = (row) => 2 * signed + (state.flat ? 0 : indent * row.depth + 2);
    const text = (row) => label(row) + (row.leaves ? ` ${grouped(row.leaves)}` : "");
    const longest = widest(state.flat ? own : rows, (row) => margin(row) + text(row).length);
    const [name, ...widths] = fitColumns(columns, Math.max(longest, header[0].length + 2), room);
    const tracks = widths.map((width, at) =>
      (columns[at].bar ? `minmax(${width + GAP}ch, 1fr)` : `${width + GAP + 0.1}ch`));
    grid.style.setProperty("--columns", [`${name + 0.6}ch`, ...tracks].join(" "));
    scroller.style.setProperty("--name", `${name + 0.6}ch`);
    tops = [0];
    for (const row of shown) {
      const cells = columns.map(({ text }, at) => (text ? linesOf(text(row), widths[at]) : 1));
      const lines = Math.max(linesOf(text(row), Math.max(name - margin(row), 4)), ...cells);
      tops.push(tops.at(-1) + lines * LINE_PIXELS + ROW_PADDING);
    }
    body.style.height = `${tops.at(-1)}px`;
    first = -1;
    paint();
  }

  function indexAt(height) {
    const after = tops.findIndex((top) => top > height);
    return clamp(after < 0 ? Infinity : after - 1, shown.length);
  }

  function paint() {
    const start = Math.max(0, 20 * Math.floor(indexAt(scroller.scrollTop) / 20) - 20);
    if (start !== first) {
      first = start;
      const count = Math.max(ROWS_DRAWN, Math.ceil(scroller.clientHeight / LINE_PIXELS) + 60);
      body.style.paddingTop = `${tops[start]}px`;
      body.replaceChildren(...shown.slice(start, start + count).map((row, at) => draw(row, start + at)));
    }
    for (const line of body.children) line.setAttribute("aria-selected", line.row === state.current);
    scroller.ariaActiveDescendantElement = body.querySelector("[aria-selected=true]");
  }

  function draw(row, index) {
    const name = element("div", { class: "pt-name", role: "gridcell" });
    if (signed) name.append(element("span", { class: "pt-sign" }, row.sign));
    const twist = element("span", { class: "pt-twist" });
    twist.style.marginLeft = `${indent * row.depth}ch`;
    if (!state.flat) name.append(twist);
    const words = element("div", {}, element("span", { class: "pt-label" }, ...breakable(label(row))));
    if (row.leaves) words.append(" ", element("span", { class: "pt-count" }, grouped(row.leaves)));
    name.append(words);
    const cells = columns.map(({ bar, style = "", draw }) =>
      element("div", { class: bar ? `pt-share ${style}` : style, role: "gridcell" }, ...draw(row)));
    const line = element("div", {
      class: `pt-row ${SIGNS[row.sign]}`, role: "row",
      "aria-level": row.depth + 1, "aria-rowindex": index + 2,
    }, name, ...cells);
    if (folds(row)) line.setAttribute("aria-expanded", row[openness()]);
    line.style.height = `${tops[index + 1] - tops[index]}px`;
    return Object.assign(line, { row });
  }

  function toggle(row) {
    if (folds(row)) row[openness()] = !row[openness()];
    relist();
  }

  // Makes the row at an index the current one, and brings it into sight.
  function go(index) {
    if (!shown.length) return;
    const at = clamp(index, shown.length);
    const row = (state.current = shown[at]);
    const least = tops[at + 1] + HEAD_PIXELS - scroller.clientHeight;
    scroller.scrollTop = Math.min(tops[at], Math.max(scroller.scrollTop, least));
    paint();
    const line = body.querySelector("[aria-selected=true]");
    const { top, bottom } = line.getBoundingClientRect();
    if (top < 0 || bottom > innerHeight) line.firstChild.scrollIntoView({ block: "nearest" });
    const more = row.sketch || row.otherNames.length;
    tip(more && details(row), line.querySelector(".pt-histogram") ?? line.children[1] ?? line);
  }

  // Goes to a row by its name, whatever hides it.
  host.reveal = (name) => {
    const row = rows.find((row) => row.name === name);
    if (!row) return;
    if (!row.matched) [search.value, state.status] = ["", ""];
    refilter();
    if (row.leaves && state.flat) flat.click(); // The flat list has no subtrees.
    for (let above = row.parent; above; above = above.parent) above[openness()] = true;
    relist();
    host.scrollIntoView({ block: "nearest" });
    scroller.scrollTop = tops[shown.indexOf(row)] - scroller.clientHeight / 3;
    scroller.focus({ preventScroll: true });
    go(shown.indexOf(row));
  };

  const here = () => shown.indexOf(state.current);
  const page = (pages) => go(indexAt((tops[here()] ?? 0) + pages * (scroller.clientHeight - 2 * HEAD_PIXELS)));
  const isOpen = () => (here() >= 0 && folds(state.current) ? state.current[openness()] : null);
  const press = () => here() >= 0 && toggle(state.current);
  keyboard(scroller, {
    ArrowDown: () => go(here() + 1),
    ArrowUp: () => go(here() - 1),
    PageDown: () => page(1),
    PageUp: () => page(-1),
    Home: () => go(0),
    End: () => go(Infinity),
    Enter: press,
    " ": press,
    // Where there is nothing to fold, these scroll to the other columns.
    ArrowRight: () => isOpen() === false && press(),
    ArrowLeft: () => !scroller.scrollLeft && (isOpen() ? press() : go(shown.indexOf(state.current?.parent))),
  });
  const tip = tooltip(scroller, ({ target, type }) => {
    const row = target.closest(".pt-row")?.row;
    const asked = type === "click" ? row && !folds(row) : target.closest(".pt-label, .pt-histogram");
    return asked ? details(row) : null;
  });
  scroller.addEventListener("focus", () => {
    if (here() < 0 && scroller.matches(":focus-visible")) go(indexAt(scroller.scrollTop));
  });
  scroller.addEventListener("scroll", paint);
  body.addEventListener("click", ({ target }) => {
    state.current = target.closest(".pt-row")?.row;
    if (state.current && folds(state.current)) toggle(state.current);
    else paint();
  });
  search.addEventListener("input", refilter);
  search.addEventListener("keydown", (event) => event.stopPropagation()); // A notebook's shortcuts.

  const nested = rows.some((row) => row.children.length) ? [...folders, flat] : [];
  const tools = element("div", { class: "pt-tools" }, search, ...nested, ...chips, count);
  host.replaceChildren(tools, ruler, scroller);
  refilter();
  new ResizeObserver(layOut).observe(ruler);
}
