// Brings each report on the page to life, once.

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

// Some notebooks run a copy of this script from elsewhere, so it cannot rely on its own place.
const views = {
  ".pt-outline": outline, ".pt-heat": heatMap, ".pt-curves": curves, ".pt-snippet": snippet, ".pt-link": link,
};
for (const scope of [document.currentScript?.parentNode, document]) {
  for (const [selector, enliven] of Object.entries(views)) {
    for (const host of scope?.querySelectorAll(`.paramtree ${selector}`) ?? []) {
      if (!host.enlivened) enliven(host);
      host.enlivened = true;
    }
  }
}
