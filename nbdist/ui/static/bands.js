// Pipeline stages as bands on the editor's module tree. A band's head is the cut that begins it.
import { h } from "./dom.js";

const EDGE = 40; // a drag this near to the table's top or bottom scrolls it
const SCROLL_MS = 30;

/** Open and unfold the rows around each cut that `state` has and `old` did not. */
export function revealCuts(state, old, ui) {
  const known = new Set(old?.bands?.map(({ cut }) => cut));
  for (const { cut, path } of state.bands) {
    if (known.has(cut)) continue;
    for (const id of path.slice(0, -1)) (state.rows[id].fold ? ui.unfolded : ui.open).add(id);
  }
}

/** For each band, the index of the row that its head goes above; null if a search hides it. */
export function headPositions(rows, bands, searching) {
  const indexOf = (id) => rows.findIndex(({ node }) => node.id === id);
  return bands.map(({ path }, stage) => {
    if (!stage) return Math.min(1, rows.length);
    // A module with one child shares that child's row.
    const own = rows.findIndex(({ node, merged }) => [...merged, node.id].includes(path.at(-1)));
    if (own >= 0) return own;
    if (searching) return null;
    const around = path.map(indexOf).findLast((index) => index >= 0) ?? 0;
    const after = rows.findIndex((row, index) => index > around && row.depth <= rows[around].depth);
    return after < 0 ? rows.length : after;
  });
}

/** The module at which a cut above this row would begin a stage, if there is one. */
export function cutAt({ node, merged }, state) {
  return [...merged, node.id].find((id) => state.rows[id]?.begins);
}

export function headView(stage, position, rows, state, link) {
  const band = state.bands[stage];
  const onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    event.stopPropagation();
    const beyond = step < 0 ? rows.slice(0, position).reverse() : rows.slice(position + 1);
    const next = beyond.map((row) => cutAt(row, state)).find(Boolean);
    if (next) link.send("cut", stage, next);
  };
  const movable = stage > 0 && {
    class: band.faulty ? "nb-movable nb-refused" : "nb-movable", tabindex: 0, onkeydown,
    title: "Drag, or press ↑ or ↓, to move this cut",
    onpointerdown: (event) => dragCut(event, stage, link),
  };
  return h("div.nb-band", {
    key: `stage ${stage}`, role: "row", "data-stage": stage, style: `--stage:${band.colour}`, ...movable,
  },
    h("span.nb-band-name", { role: "rowheader" },
      h("i.nb-grip", { "aria-hidden": "true" }),
      h("b", {}, `Stage ${stage}`),
      stage > 0 && h("span.nb-cut", { title: band.cut }, `from ${band.cut}`),
      band.trainers && h("span.nb-faint.nb-holders", {}, `on ${band.trainers}`)),
    band.time && h("span.nb-band-costs", { role: "gridcell" },
      band.slowest && h("b.nb-worse", {}, "slowest"),
      h("span.nb-bar", {}, h("i", { style: `width:${100 * band.share}%` })),
      h("b.nb-band-time", { title: "Predicted compute of this stage in a step" }, band.time),
      h("span.nb-band-peak", { title: "Estimated peak memory of its fullest trainer" }, `peak ${band.peak}`)));
}

/** Moving an element takes the focus from it, so a head that has it gets it back once drawn. */
export function keepFocus(link) {
  const head = link.root.querySelector(".nb-band:focus");
  if (head) queueMicrotask(() => head.isConnected && !head.matches(":focus") && head.focus());
}

function dragCut(down, stage, link) {
  if (down.button !== 0) return;
  const table = down.currentTarget.closest(".nb-tree");
  const listeners = new AbortController();
  const on = (type, handler) => document.addEventListener(type, handler, listeners);
  let [y, target] = [null, null];
  const aim = () => {
    if (y === null) return;
    const { top, bottom } = table.getBoundingClientRect();
    const floor = bottom - (table.querySelector(".nb-foot")?.offsetHeight ?? 0);
    table.scrollBy(0, y < top + EDGE ? -8 : y > floor ? 8 : 0);
    const distance = (row) => Math.abs(row.getBoundingClientRect().top - y);
    target?.removeAttribute("data-cut-here");
    [target] = [...table.querySelectorAll("[data-begins]")].sort((a, b) => distance(a) - distance(b));
    target?.setAttribute("data-cut-here", "");
  };
  const scrolling = setInterval(aim, SCROLL_MS);
  const end = () => {
    listeners.abort();
    clearInterval(scrolling);
    target?.removeAttribute("data-cut-here");
    link.root.removeAttribute("data-cutting");
  };
  on("pointermove", ({ clientY }) => {
    if (y === null && Math.abs(clientY - down.clientY) < 5) return;
    y = clientY;
    link.root.setAttribute("data-cutting", "");
    aim();
  });
  on("pointerup", () => {
    if (target) link.send("cut", stage, target.dataset.begins);
    end();
  });
  on("pointercancel", end);
  on("keydown", (event) => event.key === "Escape" && end());
}
