// The editor's device map, and its inspector of the selected row.
import { checkbox, field, h } from "./dom.js";

export function devicesView(state, colours, ui, link) {
  const target = (placement, label) => ({
    "data-drop": placement,
    title: `Drop a row here, or press to place the selected row on ${label}`,
    onclick: () => ui.selected !== null && link.send("_choose", ui.selected, placement),
  });
  const card = (device) => h("button.nb-device", {
    key: device.device, class: device.server && "nb-server", ...target(device.device, device.name),
  },
    h("span.nb-line", {}, h("b", {}, device.name), h("span", { class: device.over && "nb-worse" }, device.total)),
    h("span.nb-bar", {},
      device.bars.map(([kind, share, text]) =>
        h("i", { title: `${kind}: ${text}`, style: `width:${100 * share}%;background:${colours[kind]}` })),
      device.over && h("s", { title: "over the limit", style: `left:${100 * device.limit}%` }),
      device.was !== null &&
        h("u", { title: "under the plan in force", style: `left:calc(${100 * device.was}% - 1px)` })),
    h("span.nb-faint", {}, device.where),
    device.holds && h("span.nb-holds", { style: `background:${device.holds.colour}`, title: device.holds.text },
      device.holds.text));
  return h("section.nb-devices", { key: "devices", "aria-label": "Devices" },
    h("h4", {}, state.fullest ? "Devices and estimated peak memory" : "Devices"),
    h("div.nb-cards", {},
      state.devices.map(card),
      state.servers > 1 && h("button.nb-device.nb-all", { key: "ps", ...target("ps", "all servers") },
        h("b", {}, "all servers"), h("span.nb-faint", {}, "in blocks of rows"))),
    state.hidden && h("p.nb-faint", {}, `And ${state.hidden}, none fuller than these.`),
    state.fullest && partsView(state, colours));
}

function partsView({ fullest, devices }, colours) {
  const line = (swatch, name, size) => h("div.nb-line", { key: name }, h("span", {}, swatch, name), size);
  return h("div.nb-legend.nb-parts", { key: "parts", role: "group", "aria-label": "Parts of the peak" },
    h("span", {}, `The peak on ${fullest.device}:`),
    fullest.parts.map(([kind, name, size]) => line(h("i", { style: `background:${colours[kind]}` }), name, size)),
    devices.some((device) => device.over) && line(h("s", {}), "over the limit"),
    devices.some((device) => device.was !== null) && line(h("u", {}), "under the plan in force"));
}

export function inspectorView(state, link) {
  const chosen = state.selection;
  if (!chosen) {
    return h("section.nb-inspector", { key: "inspector" }, h("p.nb-faint", {},
      "Select a row to see its tiles and all of its controls. Drag a name onto a device to place it there."));
  }
  return h("section.nb-inspector", { key: "inspector", "aria-label": "Selection" },
    h("h4.nb-title", {}, chosen.title),
    h("p.nb-faint", {}, chosen.about),
    chosen.edges ? moduleControls(chosen, state, link) : tensorControls(chosen, state, link));
}

function labelled(text, control) {
  return h("label.nb-control", { key: text }, h("span", {}, text), control);
}

function moduleControls(chosen, state, link) {
  const entry = (text, what, value, placeholder) => labelled(text,
    field({ key: chosen.id, value, placeholder }, (typed) => link.send("_set_module", chosen.id, what, typed)));
  const spec = `such as (${state.mesh.find(({ staged }) => !staged)?.axis ?? "tp"}, None)`;
  return [
    h("p.nb-why", {}, chosen.why),
    chosen.recompute !== null && checkbox("Recompute its activations", chosen.recompute,
      (on) => link.send("_recompute_row", chosen.id, on), { key: `recompute ${chosen.id}` }),
    entry("Runs on", "run", chosen.run, "the trainers, or ps0"),
    entry("Input", "input", chosen.edges.input, spec),
    entry("Output", "output", chosen.edges.output, spec),
  ];
}

/** The spec after pressing `axis` on `dim`. An axis cuts one dim at most, so it leaves the others. */
export function toggled(dims, dim, axis) {
  return dims.map(({ axes }, index) => {
    const others = axes.filter((other) => other !== axis);
    const now = index === dim && !axes.includes(axis) ? [...others, axis] : others;
    return now.length > 1 ? now : (now[0] ?? null);
  });
}

function tensorControls(chosen, state, link) {
  const axisButton = (dim, { axis }) => h("button.nb-toggle", {
    "aria-pressed": String(chosen.dims[dim].axes.includes(axis)),
    "aria-label": `Split dim ${dim} over ${axis}`,
    onclick: () => link.send("_choose", chosen.id, toggled(chosen.dims, dim, axis)),
  }, axis);
  return [
    h("p.nb-why", {}, chosen.why),
    tilesView(chosen),
    chosen.dims.map(({ size }, dim) => h("div.nb-control", { key: dim },
      h("span", {}, `dim ${dim} `, h("span.nb-faint", {}, `(${size})`)),
      h("span.nb-toggles", {}, state.mesh.filter(({ staged }) => !staged).map((axis) => axisButton(dim, axis))))),
    labelled("Pin", field({ key: chosen.id, value: chosen.typed, placeholder: "any placement" },
      (typed) => link.send("_type", chosen.id, typed, true))),
  ];
}

function tilesView({ tiles, pieces, dims }) {
  if (!tiles.length) return pieces > 0 && h("p.nb-faint", {}, `${pieces} tiles, too many to draw.`);
  const height = dims.length > 1 ? 104 : 40;
  const box = (tile, [left, top, width, tall]) => h("span.nb-tile", {
    title: `${tile.label} holds ${tile.detail}`,
    style: `left:${100 * left}%;top:${100 * top}%;width:${100 * width}%;height:${100 * tall}%;` +
      `background:${tile.colour}`,
  },
    h("b", {}, tile.label), h("em", {}, tile.label.replace("trainer", "")), h("small", {}, tile.shape));
  const empty = tiles.filter((tile) => !tile.boxes.length).map((tile) => tile.label);
  return [
    h("div.nb-tiles", {
      key: "tiles", role: "img", style: `height:${height}px`,
      "aria-label": tiles.map((tile) => `${tile.label} holds ${tile.detail}`).join("; "),
    }, tiles.map((tile) => tile.boxes.map((each) => box(tile, each)))),
    empty.length > 0 && h("p.nb-faint", { key: "empty" }, `Empty shards: ${empty.join(", ")}.`),
  ];
}
