// The PlacementEditor's front end. It draws `state` and sends events; Python decides everything.
import { revealCuts } from "./bands.js";
import { checkbox, h, menu } from "./dom.js";
import { alertsView, mount, statusPill } from "./kernel.js";
import { initialize } from "./picture.js";
import { openAtFirst, treeView } from "./rows.js";
import { devicesView, inspectorView } from "./side.js";
import { footerView, toolbarView } from "./toolbar.js";

function headerView(model, state, status, link) {
  const blocked = status.tone === "offline" || status.tone === "waiting";
  const undoTitle = state.undoes === "apply" ? "Put the previous plan back in force" : "Take back the last edit";
  return h("div.nb-header", { key: "header" },
    h("div.nb-group", {},
      h("b.nb-job", {}, state.name ?? "Placement"), statusPill(model, status, link),
      h("span.nb-faint", {}, link.health !== "disconnected" && status.step)),
    state.rows && h("div.nb-group", { inert: link.health === "disconnected" },
      state.live && checkbox("Apply each edit", model.get("immediate"), (on) => link.set("immediate", on)),
      h("button", { disabled: !state.undoes, title: undoTitle, onclick: () => link.send("undo") }, "Undo"),
      h("button", { disabled: !state.dirty, onclick: () => link.send("discard") }, "Discard"),
      h("button.nb-primary", {
        disabled: !state.dirty || Boolean(state.error) || blocked,
        title: !state.live && "Compare later drafts with this plan",
        onclick: () => link.send("apply"),
      }, "Apply")));
}

function summaryView(state, link) {
  const machine = (name) => state.hardware.length
    ? menu({ value: name, "aria-label": "Hardware" }, [...new Set([...state.hardware, name])].map((n) => [n, n]),
      (chosen) => link.send("set_hardware", chosen))
    : name;
  const figure = ({ label, value, was, change, better, title, hardware, verdict, fits }) =>
    h("div.nb-figure", { key: label, title, role: "group", "aria-label": label },
      h("span.nb-faint", {}, label, hardware && [" on ", machine(hardware)],
        verdict && [", ", h(`span.nb-${fits ? "better" : "worse"}`, {}, verdict)]),
      h("span", {}, was && h("span.nb-faint", {}, `${was} → `), h("b", {}, value),
        change && h(`span.nb-${better ? "better" : "worse"}`, {}, ` ${change}`)));
  const title = state.error ? "Invalid draft" : state.dirty ? "Draft" : "This plan";
  const about = state.error ? "fix it, or undo" : !state.reviewed ? "predicting…"
    : state.summary.length ? "predicted" : "no prediction";
  return h("div.nb-summary", { key: "summary", class: state.dirty && "nb-draft", "aria-busy": String(!state.reviewed) },
    h("div.nb-figure", {}, h("b", {}, title), h("span.nb-faint", {}, about)),
    state.tracing && !state.summary.length && h("p.nb-faint.nb-tracing", { key: "tracing", role: "status" },
      "Tracing the model in the background. You can edit meanwhile; inferred placements and predictions will follow."),
    state.summary.map(figure));
}

function editorView(model, ui, link) {
  const [tree, state, status] = ["tree", "state", "status"].map((name) => model.get(name));
  const header = [headerView(model, state, status, link), alertsView(model, status, link)];
  if (!state.rows) return header;
  follow(tree, state, ui, link);

  const rows = treeView(tree, state, ui, link);
  const error = state.error && h("div.nb-error", { key: "error", role: "alert" }, state.error.text);
  const aboutRows = ["place", "run", "recompute"].includes(state.error?.field) || state.bands.some((band) => band.faulty);
  const search = (event) => {
    ui.search = event.target.value;
    link.draw();
  };
  return [header, h("div.nb-content", { key: "content", inert: link.health === "disconnected" },
    toolbarView(state, model.get("preset_names"), link),
    !aboutRows && error,
    state.notice && h("div.nb-note", { key: "notice", role: "alert" }, state.notice),
    summaryView(state, link),
    h("div.nb-body", { key: "body" },
      h("div.nb-main", {},
        h("div.nb-line", { key: "search" },
          h("input.nb-search", { type: "search", placeholder: "Search names", "aria-label": "Search names", oninput: search }),
          h("span.nb-key", {}, h("span.nb-pinned", {}, "pinned"), h("span.nb-inferred", {}, "inferred"))),
        h("div.nb-room", { key: "rows" }, rows),
        aboutRows && !ui.blamedInTree && error,
        state.notes.slice(0, 4).map((note) => h("div.nb-note", { key: note }, note)),
        state.notes.length > 4 && h("p.nb-faint", {}, `And ${state.notes.length - 4} more; nbdist.explain lists them.`)),
      h("div.nb-side", {}, devicesView(state, model.get("colours"), ui, link), inspectorView(state, link))),
    footerView(state, ui, link),
  )];
}

/** Catch up with what Python has sent since the last drawing. */
function follow(tree, state, ui, link) {
  if (tree !== ui.tree) Object.assign(ui, { tree, state: null, open: openAtFirst(tree), unfolded: new Set() });
  if (state === ui.state) return;
  const selected = state.selection?.id ?? null;
  if (selected !== (ui.state?.selection?.id ?? null) && !link.waiting) ui.selected = selected;
  revealCuts(state, ui.state, ui);
  ui.state = state;
  link.context = { job: state.uid }; // so that an Apply can't reach a job that was never shown
}

export default {
  initialize,
  render({ model, el }) {
    const ui = { search: "", selected: null, showPlan: false };
    return mount(model, el, "nb-editor", (link) => editorView(model, ui, link));
  },
};
