// The TrafficView's front end. Python measures, filters and thins; this draws.
import { checkbox, field, h, legend, menu } from "./dom.js";
import { alertsView, mount, statusPill } from "./kernel.js";
import { initialize } from "./picture.js";
import { bytes, deviceBars, deviceMatrix, lineChart, number, timeBars } from "./charts.js";

const GAP = 18;
const NARROWEST = 220;

function panel(title, aside, ...content) {
  return h("section", { key: title, "aria-label": title },
    h("div.nb-group", {}, h("h4", {}, title), h("span.nb-faint", {}, aside)), content);
}

function filtersView(model, state, link, listId) {
  const kinds = [["", "all kinds"], ...Object.keys(model.get("colours")).map((kind) => [kind, kind])];
  return h("div.nb-group", { inert: link.health === "disconnected" },
    menu({ value: model.get("kind"), "aria-label": "Kind" }, kinds, (kind) => link.set("kind", kind)),
    field({ value: model.get("tensor"), placeholder: "all tensors", "aria-label": "Tensor", list: listId },
      (text) => link.set("tensor", text)),
    h("datalist", { id: listId }, state.tensors.map((name) => h("option", { value: name }))),
    checkbox("Since the last edit", model.get("since_edit"), (on) => link.set("since_edit", on)));
}

function chartsView(state, colours, room) {
  const line = (name, curve, colour = "var(--nb-accent)") => ({ ...curve, name, colour });
  const kinds = Object.entries(state.timeline).map(([kind, curve]) => line(kind, curve, colours[kind]));
  const charts = [
    ...state.curves.map(([name, curve]) => ({ title: name, series: [line(name, curve)], now: curve.now, digits: 4 })),
    { title: "Median step (ms)", series: [line("step time", state.step_time)], now: state.step_time.now },
    { title: "Traffic per step", series: kinds, isBytes: true, now: state.last_step_bytes },
  ];
  // What is not finite comes as text.
  const nowView = ({ now, isBytes, digits }) => typeof now === "string" ? h("b.nb-bad", {}, `now ${now}`)
    : now !== null && `now ${isBytes ? bytes(now) : number(now, digits)}`;
  const steps = charts.flatMap(({ series }) => series.flatMap(({ x, faults }) =>
    [...x, ...(faults ?? []).flatMap(([from, to]) => [from, to])]));
  const span = [Math.min(...steps), Math.max(Math.min(...steps) + 1, ...steps)];
  const fit = Math.max(1, Math.floor((room + GAP) / (NARROWEST + GAP)));
  const columns = Math.ceil(charts.length / Math.ceil(charts.length / fit));
  const width = Math.max(120, Math.floor((room - GAP * (columns - 1)) / columns));
  return h("div.nb-charts", { key: "charts", style: `grid-template-columns:repeat(${columns}, minmax(0, 1fr))` },
    charts.map((chart) => panel(chart.title, nowView(chart), lineChart({ ...chart, marks: state.marks, width, span }))));
}

function timesView({ rows, colours, steps, verdict }) {
  return h("div.nb-totals", { key: "times" },
    panel("Where a step's time goes", `mean of the last ${steps === 1 ? "step" : `${steps} steps`}`,
      timeBars(rows, colours), legend(Object.keys(colours), colours, h("span.nb-verdict", {}, verdict))));
}

function trafficView(model, link, listId) {
  const [state, colours] = [model.get("state"), model.get("colours")];
  if (!state.status) return [h("p.nb-empty", {}, "Waiting for the first figures."), alertsView(model, {}, link)];
  const kinds = Object.keys(colours).filter((kind) => state.sent.some((sizes) => sizes[kind]) || state.timeline[kind]);
  const filtered = model.get("kind") || model.get("tensor") || model.get("since_edit");
  const edits = state.marks.slice(-4).map(([step, text]) => `step ${step}, ${text}`);
  return [
    h("div.nb-header", { key: "header" },
      h("div.nb-group", {}, h("b.nb-job", {}, "Traffic"), statusPill(model, state.status, link),
        h("span.nb-faint.nb-scope", {}, `${bytes(state.total)} ${state.scope}`)),
      filtersView(model, state, link, listId)),
    alertsView(model, state.status, link),
    state.ended && h("div.nb-note", { key: "ended" }, state.ended),
    h("div.nb-content", { key: "content", inert: link.health === "disconnected" },
      state.total > 0
        ? h("div.nb-totals", { key: "totals" },
          panel("Per device", "", deviceBars(state, colours), legend(kinds, colours)),
          panel("Device to device", state.modelled && "pairs are modelled: NCCL picks its own routes", deviceMatrix(state)))
        : h("p.nb-empty", {}, filtered ? "No transfer passes these filters." : "Nothing has moved between devices yet."),
      state.times && timesView(state.times),
      chartsView(state, colours, link.root.clientWidth - 24),
      edits.length > 0 && h("p.nb-edits.nb-faint", { key: "edits" },
        `Dashed lines are plan edits${state.marks.length > 4 ? ", most recently" : ""}: ${edits.join("; ")}. `,
        "Traffic per step leaves out the moves themselves.")),
  ];
}

export default {
  initialize,
  render({ model, el }) {
    const listId = `nb-tensors-${Math.random().toString(36).slice(2)}`;
    return mount(model, el, "nb-traffic-view", (link) => trafficView(model, link, listId));
  },
};
