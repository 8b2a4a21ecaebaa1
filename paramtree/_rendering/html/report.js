// What the views share, and then the start of each. Strings enter the page only as text nodes.

function element(tag, attributes, ...children) {
  const node = ["svg", "rect", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function button(attributes, content, action) {
  const node = element("button", { type: "button", ...attributes }, ...content);
  node.addEventListener("click", action);
  return node;
}

// Goes from any element of a report to a row of its outline.
function reveal(from, name) {
  from.closest(".paramtree").querySelector(".pt-outline")?.reveal(name);
}

function grouped(count) {
  return count.toLocaleString("en-US");
}

function clamp(index, length) {
  return Math.max(0, Math.min(index, length - 1));
}

// Makes `host` one stop of the Tab key. An action that returns false leaves its key to the browser.
function keyboard(host, actions) {
  host.tabIndex = 0;
  host.addEventListener("keydown", (event) => {
    if (event.target !== host || event.altKey || event.ctrlKey || event.metaKey) return;
    if (!actions[event.key]) return;
    event.stopPropagation(); // A notebook has shortcuts of its own.
    if (actions[event.key]() !== false) event.preventDefault();
  });
}

// Shows what `describe` gives for a move of the mouse or a tap on `host`, if anything.
// Returns a function that shows content beside an element, for the keyboard.
function tooltip(host, describe) {
  const tip = element("div", { class: "pt-tip", role: "tooltip", popover: "manual" });
  let anchor = null;
  const place = (x, y) => {
    const { offsetWidth: width, offsetHeight: height } = tip;
    tip.style.left = `${Math.max(0, Math.min(x + 14, innerWidth - width - 20))}px`;
    tip.style.top = `${y + 16 + height > innerHeight ? Math.max(0, y - height - 24) : y + 16}px`;
  };
  const follow = () => {
    if (!tip.isConnected || !anchor) return;
    if (!anchor.isConnected) return tip.remove();
    const { left, bottom } = anchor.getBoundingClientRect();
    place(left, bottom - 8);
  };
  const show = (content, beside) => {
    if (!content) return tip.remove();
    tip.replaceChildren(...content);
    tip.style.left = "0"; // Where nothing narrows it while it is measured.
    if (!tip.isConnected) {
      host.closest(".paramtree").append(tip);
      tip.showPopover?.(); // The top layer escapes a notebook cell's clipping.
    }
    if ((anchor = beside)) follow();
  };
  const point = (event) => {
    show(describe(event), null);
    place(event.clientX, event.clientY);
  };
  const byMouse = (action) => (event) => event.pointerType === "touch" || action(event);
  host.addEventListener("pointermove", byMouse(point));
  host.addEventListener("pointerleave", byMouse(() => tip.remove()));
  host.addEventListener("click", point);
  host.addEventListener("blur", () => tip.remove());
  host.addEventListener("keydown", ({ key }) => key === "Escape" && tip.remove());
  addEventListener("pointercancel", () => tip.remove()); // A finger has begun to scroll.
  addEventListener("scroll", follow, true);
  return show;
}

function snippet(host) {
  const code = host.firstChild;
  const copy = button({ "aria-live": "polite" }, ["Copy"], async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      copy.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // Plain HTTP and sandboxed frames have no clipboard.
      copy.textContent = document.execCommand("copy") ? "Copied" : "Selected: now copy it";
    }
  });
  copy.addEventListener("blur", () => (copy.textContent = "Copy"));
  host.prepend(element("div", { class: "pt-tools" }, copy));
}

function link(host) {
  const label = `Show ${host.dataset.name} in the tree`;
  host.append(button({ "aria-label": label, title: label }, [], () => reveal(host, host.dataset.name)));
}

// Each view starts once.
// Some notebooks run a copy of this script from elsewhere, so it cannot rely on its own place.
const views = {
  ".pt-outline": outline, ".pt-heat": heatMap, ".pt-curves": curves, ".pt-snippet": snippet, ".pt-link": link,
};
for (const scope of [document.currentScript?.parentNode, document]) {
  for (const [selector, start] of Object.entries(views)) {
    for (const host of scope?.querySelectorAll(`.paramtree ${selector}`) ?? []) {
      if (!host.started) start(host);
      host.started = true;
    }
  }
}
