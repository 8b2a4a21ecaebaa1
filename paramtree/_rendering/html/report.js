// Brings each report on the page to life, once. Strings enter the page only as text nodes.

function element(tag, attributes, ...children) {
  const node = ["svg", "rect", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Shows beside the pointer what `describe` gives for a move over `host`, if anything.
function tooltip(host, describe) {
  const tip = element("div", { class: "pt-tip", role: "tooltip", popover: "manual" });
  host.addEventListener("pointerleave", () => tip.remove());
  host.addEventListener("pointermove", (event) => {
    const content = describe(event);
    if (!content) return tip.remove();
    tip.replaceChildren(...content);
    if (!tip.isConnected) {
      host.closest(".paramtree").append(tip);
      tip.showPopover?.(); // The top layer escapes a notebook cell's clipping.
    }
    const { clientX: x, clientY: y } = event;
    const { offsetWidth: width, offsetHeight: height } = tip;
    tip.style.left = `${Math.max(0, Math.min(x + 14, innerWidth - width - 20))}px`;
    tip.style.top = `${y + 16 + height > innerHeight ? Math.max(0, y - height - 10) : y + 16}px`;
  });
}

function heatMap(table) {
  tooltip(table, ({ target }) => {
    const cell = target.closest("td");
    if (!cell) return null;
    const [row, column] = [cell.parentNode.cells[0], table.rows[0].cells[cell.cellIndex]];
    const value = { "": "no such leaf", 0: "unchanged" }[cell.dataset.value] ?? cell.dataset.value;
    return [`${row.textContent}  ${column.textContent}\n`, element("b", {}, value)];
  });
}

function curves(host) {
  const { steps, xs, series } = JSON.parse(host.dataset.json);
  const [plot, cursor] = [host.querySelector(".pt-plot"), host.querySelector(".pt-cursor")];
  const [lines, keys] = ["g", "tr"].map((tag) => host.querySelectorAll(`${tag}.pt-series`));
  const light = (chosen) => {
    for (const nodes of [lines, keys]) {
      nodes.forEach((node, index) => node.classList.toggle("pt-lit", index === chosen));
    }
    cursor.setAttribute("r", 0);
  };
  keys.forEach((key, index) => key.addEventListener("pointerenter", () => light(index)));
  for (const node of [plot, ...keys]) node.addEventListener("pointerleave", () => light(-1));
  tooltip(plot, (event) => {
    const toPlot = plot.getScreenCTM().inverse();
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(toPlot);
    let best = { distance: Infinity };
    series.forEach(([, ys], index) => ys.forEach((height, at) => {
      const distance = height === null ? Infinity : Math.hypot(xs[at] - x, height - y);
      if (distance < best.distance) best = { distance, index, at };
    }));
    light(best.index);
    if (best.index === undefined) return null;
    const [name, ys, values] = series[best.index];
    for (const [key, value] of [["cx", xs[best.at]], ["cy", ys[best.at]], ["r", 4.5]]) {
      cursor.setAttribute(key, value);
    }
    return [`${name}\nstep ${grouped(steps[best.at])}  `, element("b", {}, values[best.at])];
  });
}

function grouped(count) {
  return count.toLocaleString("en-US");
}

// Some notebooks run a copy of this script from elsewhere, so it cannot rely on its own place.
const views = { ".pt-outline": outline, ".pt-heat": heatMap, ".pt-curves": curves };
for (const scope of [document.currentScript?.parentNode, document]) {
  for (const [selector, enliven] of Object.entries(views)) {
    for (const host of scope?.querySelectorAll(`.paramtree ${selector}`) ?? []) {
      if (!host.enlivened) enliven(host);
      host.enlivened = true;
    }
  }
}
