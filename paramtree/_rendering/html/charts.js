// Lets the mouse, a finger and the keyboard read the values of heat maps and curves.

function heatMap(table) {
  const grid = [...table.rows].map((row) => [...row.querySelectorAll("td")]).filter((row) => row.length);
  let [y, x, tapped] = [0, 0, null];
  const describe = (cell, hint = "") => {
    const [row, column] = [cell.parentNode.cells[0], table.rows[0].cells[cell.cellIndex]];
    const { leaf, value } = cell.dataset;
    const name = leaf ?? `${row.textContent}  ${column.textContent}`;
    return [`${name}\n`, element("b", {}, value), leaf ? hint : ""];
  };
  const follow = (cell) => reveal(table, cell.dataset.leaf);
  const choose = (row, column) => {
    grid[y][x].classList.remove("pt-current");
    [y, x] = [clamp(row, grid.length), clamp(column, grid[0].length)];
    grid[y][x].classList.add("pt-current");
  };
  const go = (row, column) => {
    choose(row, column);
    grid[y][x].scrollIntoView({ block: "nearest", inline: "center" });
    tip(describe(grid[y][x], "  Enter goes to the leaf"), grid[y][x]);
  };
  const tip = tooltip(table, ({ target, pointerType }) => {
    const cell = target.closest("td");
    return cell && describe(cell, pointerType === "touch" ? "  Tap again for the leaf" : "");
  });
  table.addEventListener("click", ({ target, pointerType }) => {
    const cell = target.closest("td");
    if (!cell) return;
    choose(grid.findIndex((row) => row.includes(cell)), cell.cellIndex - 1);
    if (pointerType !== "touch" || cell === tapped) follow(cell);
    tapped = cell;
  });
  table.addEventListener("focus", () => table.matches(":focus-visible") && go(y, x));
  keyboard(table, {
    ArrowUp: () => go(y - 1, x),
    ArrowDown: () => go(y + 1, x),
    ArrowLeft: () => go(y, x - 1),
    ArrowRight: () => go(y, x + 1),
    Home: () => go(y, 0),
    End: () => go(y, Infinity),
    Enter: () => follow(grid[y][x]),
  });
}

function curves(host) {
  const { steps, xs, series, axis, names } = JSON.parse(host.dataset.json);
  const [plot, cursor] = [host.querySelector(".pt-plot"), host.querySelector(".pt-cursor")];
  const [lines, keys] = ["g", "tr"].map((tag) => host.querySelectorAll(`${tag}.pt-series`));
  let [line, step] = [0, steps.length - 1];
  const light = (chosen) => {
    for (const nodes of [lines, keys]) {
      nodes.forEach((node, index) => node.classList.toggle("pt-lit", index === chosen));
    }
    cursor.removeAttribute("d");
  };
  // Marks one point and describes it. The legend then has every series' value at that step.
  const choose = (index, at) => {
    [line, step] = [clamp(index, series.length), clamp(at, steps.length)];
    const [name, ys, values] = series[line];
    const when = `${axis} ${grouped(steps[step])}`;
    light(line);
    if (ys[step] !== null) cursor.setAttribute("d", `M${xs[step]} ${ys[step]}h0`);
    for (const heading of host.querySelectorAll("th.pt-number")) heading.textContent = when;
    keys.forEach((key, index) => (key.lastChild.textContent = series[index][2][step]));
    return [`${name}\n${names[step] ?? when}  `, element("b", {}, values[step] || "no value")];
  };
  const go = (index, at) => tip(choose(index, at), cursor.hasAttribute("d") ? cursor : plot);
  const tip = tooltip(plot, ({ clientX, clientY }) => {
    const { a: stretch, e: left, f: top } = cursor.getScreenCTM();
    let best = { distance: Infinity };
    series.forEach(([, ys], index) => ys.forEach((y, at) => {
      const distance = Math.hypot(left + stretch * xs[at] - clientX, top + y - clientY);
      if (y !== null && distance < best.distance) best = { distance, index, at };
    }));
    return best.index === undefined ? null : choose(best.index, best.at);
  });
  keys.forEach((key, index) => {
    for (const type of ["pointerenter", "click"]) key.addEventListener(type, () => light(index));
  });
  for (const node of [plot, ...keys]) node.addEventListener("pointerleave", () => light(-1));
  plot.addEventListener("blur", () => light(-1));
  plot.addEventListener("focus", () => plot.matches(":focus-visible") && go(line, step));
  const follow = () => names.length > 0 && reveal(plot, names[step]);
  plot.addEventListener("click", ({ pointerType }) => pointerType === "touch" || follow());
  const stride = Math.ceil(steps.length / 10);
  keyboard(plot, {
    ArrowUp: () => go(line - 1, step),
    ArrowDown: () => go(line + 1, step),
    ArrowLeft: () => go(line, step - 1),
    ArrowRight: () => go(line, step + 1),
    PageUp: () => go(line, step - stride),
    PageDown: () => go(line, step + stride),
    Home: () => go(line, 0),
    End: () => go(line, Infinity),
    Enter: follow,
  });
}
