// The PlacementEditor's front end. It draws `state` and sends events; Python decides everything.
import { checkbox, h } from "./dom.js";
import { heldNotice, mount, statusPill } from "./kernel.js";
import { openAtFirst, treeView } from "./rows.js";
import { devicesView, inspectorView } from "./side.js";
import { footerView, toolbarView } from "./toolbar.js";

function headerView(state, status, immediate, link) {
  const blocked = status.tone === "offline" || status.tone === "waiting";
  const undoTitle = state.undoes === "apply" ? "Put the previous plan back in force" : "Take back the last edit";
  return h("div.nb-header", { key: "header" },
    h("div.nb-group", {},
      h("b.nb-job", {}, state.name ?? "Placement"), statusPill(status), h("span.nb-faint", {}, status.step)),
    state.rows && h("div.nb-group", {},
      state.live && checkbox("Apply each edit", immediate, (on) => link.set("immediate", on)),
      h("button", { disabled: !state.undoes, title: undoTitle, onclick: () => link.send("undo") }, "Undo"),
      h("button", { disabled: !state.dirty, onclick: () => link.send("discard") }, "Discard"),
      h("button.nb-primary", {
        disabled: !state.dirty || Boolean(state.error) || blocked,
        title: !state.live && "Compare later drafts with this plan",
        onclick: () => link.send("apply"),
      }, "Apply")));
}

function summaryView(state) {
  const figure = ({ label, value, was, change, better }) => h("div.nb-figure", {},
    h("span.nb-faint", {}, label),
    h("span", {}, was && h("span.nb-faint", {}, `${was} → `), h("b", {}, value),
      change && h(`span.nb-${better ? "better" : "worse"}`, {}, ` ${change}`)));
  const title = state.error ? "Invalid draft" : state.dirty ? "Draft" : "This plan";
  return h("div.nb-summary", { key: "summary", class: state.dirty && "nb-draft" },
    h("div.nb-figure", {}, h("b", {}, title),
      h("span.nb-faint", {}, state.summary.length ? "predicted" : state.error ? "fix it, or undo" : "no prediction")),
    state.summary.map(figure));
}

function editorView(model, ui, link) {
  const [tree, state, status] = ["tree", "state", "status"].map((name) => model.get(name));
  const header = [
    headerView(state, status, model.get("immediate"), link),
    status.tone === "offline" && h("div.nb-error", { key: "offline", role: "alert" }, status.text),
    heldNotice(link),
  ];
  if (!state.rows) return header;
  follow(tree, state, ui, link);

  const rows = treeView(tree, state, ui, link);
  const error = state.error && h("div.nb-error", { key: "error", role: "alert" }, state.error.text);
  const aboutRows = ["place", "run"].includes(state.error?.field);
  const search = (event) => {
    ui.search = event.target.value;
    link.draw();
  };
  return [
    header,
    toolbarView(state, model.get("preset_names"), ui, link),
    !aboutRows && error,
    state.notice && h("div.nb-note", { key: "notice", role: "alert" }, state.notice),
    summaryView(state),
    h("div.nb-body", { key: "body" },
      h("div.nb-main", {},
        h("div.nb-line", { key: "search" },
          h("input.nb-search", { type: "search", placeholder: "Search names", "aria-label": "Search names", oninput: search }),
          h("span.nb-key", {}, h("span.nb-pinned", {}, "pinned"), h("span.nb-inferred", {}, "inferred"))),
        rows,
        aboutRows && !ui.blamedInTree && error,
        state.notes.slice(0, 4).map((note) => h("div.nb-note", { key: note }, note)),
        state.notes.length > 4 && h("p.nb-faint", {}, `And ${state.notes.length - 4} more; nbdist.explain lists them.`)),
      h("div.nb-side", {}, devicesView(state, model.get("colours"), ui, link), inspectorView(state, link))),
    footerView(state, ui, link),
  ];
}

/** Catch up with what Python has sent since the last drawing. */
function follow(tree, state, ui, link) {
  if (tree !== ui.tree) Object.assign(ui, { tree, open: openAtFirst(tree), unfolded: new Set() });
  if (state === ui.state) return;
  const selected = state.selection?.id ?? null;
  if (selected !== (ui.state?.selection?.id ?? null) && !link.waiting) ui.selected = selected;
  ui.state = state;
  // Python forecasts only when asked, since the answer to an event runs between cells.
  if (!state.reviewed) link.tell("_review");
}

export default {
  render({ model, el }) {
    const ui = { search: "", selected: null, memory: "", showPlan: false };
    return mount(model, el, "nb-editor", (link) => editorView(model, ui, link));
  },
};
