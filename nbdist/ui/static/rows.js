// The editor's module tree.
import { cutAt, headPositions, headView, keepFocus } from "./bands.js";
import { h, menu } from "./dom.js";

const MOST_ROWS = 300;
const OPEN_ROWS = 18;

/** The rows that show, in order, as { node, depth, open, group, label, merged }.
 * `merged` has the modules without a row of their own that begin with this one. */
export function visibleRows(tree, ui) {
  const words = ui.search.toLowerCase().split(/\s+/).filter(Boolean);
  const rows = [];
  const matches = (node) => words.every((word) => node.id.toLowerCase().includes(word));
  const found = (node) => matches(node) || (node.children ?? []).some(found);

  function visit(node, depth, group = null, prefix = "", merged = []) {
    // A search for one block of several looks inside the fold.
    if (node.copies && (ui.unfolded.has(node.id) || !found(node))) {
      node.copies.forEach((copy, index) => visit(copy, depth, index === 0 && node, prefix, index ? [] : merged));
    } else if (!found(node) && !(node.children ?? []).some(foundInCopies)) {
      return;
    } else if (node.children?.length === 1 && node.id && !node.copies && !group && node.children[0].children) {
      visit(node.children[0], depth, null, `${prefix}${node.label}.`, [...merged, node.id]);
    } else {
      const open = Boolean(node.children) && (words.length > 0 || ui.open.has(node.id));
      rows.push({ node, depth, open, group, label: prefix + node.label, merged });
      if (open) node.children.forEach((child) => visit(child, depth + 1));
    }
  }
  function foundInCopies(node) {
    return matches(node) || [...(node.children ?? []), ...(node.copies ?? [])].some(foundInCopies);
  }
  if (tree.children) visit(tree, 0);
  return rows;
}

/** Which modules start open: level by level, for as long as the rows stay few. */
export function openAtFirst(tree) {
  const open = new Set();
  let count = 0;
  for (let level = [tree]; level.length; level = level.flatMap((node) => node.children)) {
    level = level.filter((node) => node.children);
    const below = level.filter((node) => node.children.length > 1 || !node.children[0]?.children);
    count += below.reduce((sum, node) => sum + node.children.length, 0);
    if (count > OPEN_ROWS && open.size) break;
    level.forEach((node) => open.add(node.id));
  }
  return open;
}

/** What a row's menu offers, as [choice, text]. */
export function choices(node, state) {
  const splits = state.mesh.filter(({ staged }) => !staged).flatMap(({ axis }) => {
    const dims = node.children ? ["rows"] : node.ndim === 1 ? ["split"] : ["rows", "columns"];
    return dims.slice(0, node.ndim ?? 1).map((word, dim) => [{ axis, dim }, `${word} over ${axis}`]);
  });
  const devices = [...state.devices].sort((a, b) => b.server - a.server);
  return [
    [null, "infer (no pin)"],
    ...(node.table ? [] : [["replicate", "replicate"], ...splits]),
    ...(state.servers ? [["ps", "ps (all servers)"]] : []),
    ...devices.map(({ device }) => [device, device]),
  ];
}

export function treeView(tree, state, ui, link) {
  const all = visibleRows(tree, ui);
  const rows = all.slice(0, MOST_ROWS);
  const stop = rows.find(({ node }) => node.id === ui.selected) ?? rows[0];
  const blamed = rows.findLast(({ node }) => state.rows[node.id]?.faulty);
  const positions = headPositions(rows, state.bands, Boolean(ui.search));
  const error = h("div.nb-error", { key: "error", role: "alert" }, state.error?.text);
  const heads = (index) => state.bands.map((band, stage) => positions[stage] === index &&
    [headView(stage, index, rows, state, link), band.faulty && error]);
  const bandAt = (index) => positions.findLastIndex((at) => at !== null && at <= index);
  ui.blamedInTree = Boolean(blamed) || state.bands.some((band, stage) => band.faulty && positions[stage] !== null);
  keepFocus(link);
  const heading = (name, text, title) => h(`span.nb-${name}`, { role: "columnheader", title }, text);
  const longest = Math.max(0, ...rows.map(({ node }) => state.rows[node.id]?.text.length ?? 0));
  return h("div.nb-tree", { role: "treegrid", "aria-label": "Parameters", style: `--letters:${longest}` },
    h("div.nb-row.nb-head", { role: "row" },
      heading("name", "Name"), heading("shape", "Shape"), heading("size", "Size"),
      heading("place", "Placement"), heading("traffic", "Per step", "Predicted bytes moved in a step")),
    rows.map((row, index) => [
      heads(index),
      rowView({ ...row, band: bandAt(index) }, state, ui, link, row === stop,
        (event) => onKey(event, rows, index, ui, link)),
      row === blamed && error,
    ]),
    heads(rows.length),
    !rows.length && h("div.nb-empty", {}, "No parameter has that in its name."),
    all.length > rows.length &&
      h("div.nb-empty", {}, `${all.length - rows.length} more rows. Search, or fold some.`),
    !ui.search && h("div.nb-foot", { key: "totals", role: "rowgroup" }, state.totals.map(totalView)));
}

function totalView({ label, size, traffic }) {
  const cell = (name, text, title) => h(`span.nb-${name}`, { role: "gridcell", title }, text);
  return h("div.nb-row.nb-total", { key: `total ${label}`, role: "row", "data-total": label },
    cell("name", label), cell("shape"), cell("size", size, size && "Held by a trainer at its peak"),
    cell("place"), cell("traffic", traffic));
}

function rowView({ node, depth, open, group, label, merged, band }, state, ui, link, isTabStop, onkeydown) {
  const cell = state.rows[node.id] ?? {};
  const name = node.id || state.name;
  const fold = node.copies ? node : group;
  const press = (action) => (event) => {
    event.stopPropagation();
    action();
    link.draw();
  };
  const stages = cell.stages ?? [];
  const astray = !open && !cell.text?.startsWith("stage") && stages.some((stage) => stage !== band);
  const colour = state.bands[stages.length === 1 ? stages[0] : band]?.colour;
  const offered = choices(node, state);
  const options = [["now", cell.text], ...offered.map(([, text]) => [text, text])];
  const choose = (text) => {
    ui.selected = node.id;
    link.send("_choose", node.id, offered.find((choice) => choice[1] === text)[0]);
  };
  return h("div.nb-row", {
    key: node.id, role: "row", "data-id": node.id, tabindex: isTabStop ? 0 : -1, onkeydown,
    "aria-level": depth + 1, "aria-selected": String(node.id === ui.selected),
    "aria-expanded": node.children && String(open),
    "data-begins": cutAt({ node, merged }, state), style: colour && `--stage:${colour}`,
    class: [node.children && "nb-module", cell.changed && !open && "nb-changed"].filter(Boolean).join(" "),
    onclick: (event) => event.target.tagName !== "SELECT" && select(node.id, ui, link),
  },
    h("span.nb-name", {
      role: "gridcell", style: `padding-left:${Math.max(0, depth - 1) * 12}px`, title: name,
      onpointerdown: (event) => startDrag(event, node.id, name, link),
    },
      h("span.nb-twist", { "aria-hidden": "true", onclick: node.children && press(() => flip(ui.open, node.id)) }),
      h("span.nb-label", {}, label || state.name),
      fold && h("button.nb-tag", {
        tabindex: -1, onclick: press(() => flip(ui.unfolded, fold.id)),
        title: node.copies ? "Edited together. Click, or press F, to list each block." : "Fold the repeats (F)",
      }, node.copies ? `×${node.copies.length}` : "fold"),
      (node.tags ?? []).map((tag) => h("span.nb-tag", {}, tag)),
      astray && h("span.nb-tag", { title: "The stages that hold it" },
        `stage${stages.length > 1 ? "s" : ""} ${stages.length > 3 ? `${stages[0]}…${stages.at(-1)}` : stages.join(", ")}`),
      cell.recomputed && h("span.nb-tag", { title: "Backward computes its activations again" },
        "↻", h("span", {}, cell.recomputed === "all" ? " recomputed" : " some recomputed")),
      cell.follows && !open && h("small.nb-because", { title: cell.why }, `follows ${cell.follows}`)),
    h("span.nb-shape", { role: "gridcell", title: node.shape }, node.shape),
    h("span.nb-size", { role: "gridcell" }, node.size),
    h("span.nb-place", { role: "gridcell" },
      menu({
        value: "now", class: `nb-${cell.faulty ? "faulty" : cell.origin}`, tabindex: isTabStop ? 0 : -1,
        "aria-label": `Placement of ${name}`,
        title: `${cell.text}: ${cell.origin === "partly" ? "partly pinned" : cell.origin}. ${cell.why ?? ""}`,
      }, options, choose)),
    h("span.nb-traffic", { role: "gridcell" }, cell.traffic));
}

function flip(set, id) {
  if (!set.delete(id)) set.add(id);
}

function select(id, ui, link) {
  ui.selected = id;
  link.send("select", id);
  link.draw();
}

function onKey(event, rows, index, ui, link) {
  if (event.target !== event.currentTarget) return;
  const { node, depth, open, group } = rows[index];
  const go = (row) => {
    if (!row) return;
    select(row.node.id, ui, link);
    link.root.querySelector('.nb-row[aria-selected="true"]')?.focus();
  };
  const fold = () => {
    const target = node.copies ? node : group;
    if (!target) return;
    flip(ui.unfolded, target.id);
    go({ node: node.copies ? node.copies[0] : group });
  };
  const parent = () => rows.slice(0, index).findLast((row) => row.depth < depth);
  const action = {
    ArrowDown: () => go(rows[index + 1]),
    ArrowUp: () => go(rows[index - 1]),
    Home: () => go(rows[0]),
    End: () => go(rows.at(-1)),
    ArrowRight: () => (open ? go(rows[index + 1]) : ui.open.add(node.id)),
    ArrowLeft: () => (open ? ui.open.delete(node.id) : go(parent())),
    Enter: () => event.target.querySelector("select").focus(),
    " ": () => go(rows[index]),
    Delete: () => link.send("_choose", node.id, null),
    f: fold,
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  event.stopPropagation();
  action();
  link.draw();
}

/** Pointer events, not HTML drag and drop: the notebook takes those for moving cells. */
function startDrag(down, id, name, link) {
  if (down.button !== 0 || down.target.tagName === "BUTTON") return;
  const ghost = Object.assign(document.createElement("div"), { className: "nb-ghost", textContent: name });
  const listeners = new AbortController();
  const on = (type, handler) => document.addEventListener(type, handler, listeners);
  let target = null;
  const end = () => {
    listeners.abort();
    ghost.remove();
    target?.removeAttribute("data-over");
    link.root.removeAttribute("data-dragging");
  };
  on("pointermove", ({ clientX: x, clientY: y }) => {
    if (!ghost.isConnected && Math.hypot(x - down.clientX, y - down.clientY) < 5) return;
    document.body.append(ghost);
    ghost.style.cssText = `left:${x + 12}px;top:${y + 8}px`;
    link.root.setAttribute("data-dragging", "");
    target?.removeAttribute("data-over");
    target = document.elementFromPoint(x, y)?.closest("[data-drop]");
    if (!link.root.contains(target)) target = null;
    target?.setAttribute("data-over", "");
  });
  on("pointerup", () => {
    if (target) link.send("_choose", id, target.dataset.drop);
    end();
  });
  on("pointercancel", end);
  on("keydown", (event) => event.key === "Escape" && end());
}
