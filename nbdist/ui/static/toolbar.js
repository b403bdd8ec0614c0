// The editor's controls for the plan as a whole.
import { checkbox, field, h, menu, onEnter } from "./dom.js";

/** A number if it is one; otherwise the text, for Python to say what is wrong with it. */
function numeric(text) {
  return text === "" ? null : /^-?\d+$/.test(text) ? Number(text) : text;
}

function group(title, ...controls) {
  return h("div.nb-group", { role: "group", "aria-label": title }, h("h4", {}, title), controls);
}

export function toolbarView(state, presets, link) {
  return h("div.nb-toolbar", { key: "toolbar" },
    group("Mesh", state.mesh.map((axis, index) => axisView(axis, index, state, link)),
      h("button", { onclick: () => link.send("_set_axis", null, "add", null) }, "Add axis")),
    h("div.nb-group.nb-proposals", {},
      menu({ value: "", "aria-label": "Preset", class: "nb-presets" }, [["", "Presets"], ...presets],
        (name) => link.send("preset", name)),
      h("button", { onclick: () => link.send("suggest"), title: "Search for the fastest plan that keeps your own pins" },
        link.working === "suggest" ? "Searching…" : "Suggest"),
      h("label.nb-check", {}, "within", field({
        value: state.limit, placeholder: state.gpuMemory || "any memory",
        class: "nb-memory", "aria-label": "Memory limit per device",
        title: "Memory limit per device, such as 2GiB",
      }, (text) => link.send("set_memory", text)))),
    h("div.nb-options", {}, stagesView(state, link), serversView(state, link), precisionView(state, link)));
}

function axisView({ axis, size, data, staged }, index, state, link) {
  const set = (what, value) => link.send("_set_axis", axis, what, value);
  return h("span.nb-axis", { key: index, class: state.error?.field === "mesh" && "nb-faulty" },
    field({ value: axis, "aria-label": `Name of axis ${axis}`, style: `width:${axis.length + 1.5}ch` },
      (name) => set("name", name)),
    "=",
    field({
      value: size, inputmode: "numeric", "aria-label": `Size of axis ${axis}`,
      style: `width:${size.length + 1.5}ch`,
    }, (text) => set("size", numeric(text) ?? 1)),
    !staged && checkbox("data", data, (on) => set("data", on), { key: axis, title: `Whether ${axis} splits the batch` }),
    state.mesh.length > 1 &&
      h("button", { "aria-label": `Remove axis ${axis}`, title: "Remove", onclick: () => set("name", null) }, "×"));
}

function optionField(name, text, state, link, placeholder) {
  const value = state.options[name] ?? "";
  const props = { value, placeholder, class: "nb-number", inputmode: "numeric" };
  return h("label.nb-check", { key: name }, text,
    field(props, (typed) => link.send("configure", { [name]: numeric(typed) })));
}

function optionMenu(name, label, words, state, link) {
  const options = words.map((word) => [word, word.replace("_", " ")]);
  return menu({ key: name, value: state.options[name], "aria-label": label }, options,
    (word) => link.send("configure", { [name]: word }));
}

function stagesView(state, link) {
  const count = Math.max(1, state.bands.length);
  return group("Stages",
    field({ value: count, class: "nb-number nb-count", inputmode: "numeric", "aria-label": "Number of stages" },
      (text) => link.send("balance", numeric(text) ?? 1)),
    count > 1 && optionField("microbatches", "microbatches", state, link, state.microbatches),
    count > 1 && h("button", { onclick: () => link.send("balance"), title: "Cut where the stages take equally long" },
      link.working === "balance" ? "Balancing…" : "Balance"));
}

function serversView(state, link) {
  const mode = state.options.ps_mode;
  return group("Servers",
    !state.live && field({ value: state.servers, class: "nb-number", "aria-label": "Number of servers" },
      (text) => link.send("set_servers", numeric(text) ?? 0)),
    optionMenu("ps_mode", "Server mode", ["sync", "async", "geo"], state, link),
    mode === "async" && optionField("ps_staleness", "staleness ≤", state, link, "any"),
    mode === "geo" && optionField("geo_steps", "steps per push", state, link),
    resultsTag(mode !== "sync", "Async and geo mode change the maths: results then differ from DDP's."));
}

function precisionView(state, link) {
  const dtypeMenu = (name, text, none) => h("label.nb-check", { key: name }, text,
    menu({ value: state.options[name] ?? "", "aria-label": name, title: name },
      [["", none], ...state.dtypes.map((dtype) => [dtype, dtype])],
      (dtype) => link.send("configure", { [name]: dtype || null })));
  return group("Precision",
    dtypeMenu("param_dtype", "compute", "as stored"), dtypeMenu("reduce_dtype", "reduce", "the same"),
    resultsTag(state.options.param_dtype || state.options.reduce_dtype,
      "Other dtypes round differently: results then differ from DDP's."));
}

/** Beside the only controls that change the maths. */
function resultsTag(inUse, title) {
  return h("small.nb-results", { key: "results", class: inUse && "nb-in-use", title }, "changes results");
}

export function footerView(state, ui, link) {
  const count = state.entries.length;
  const toggle = () => {
    ui.showPlan = !ui.showPlan;
    link.draw();
  };
  return h("div.nb-footer", { key: "footer" },
    h("div.nb-line", {},
      h("button.nb-plain", { "aria-expanded": String(ui.showPlan), onclick: toggle },
        h("span.nb-twist", {}), `Plan: ${count} ${count === 1 ? "entry" : "entries"}`),
      h("span.nb-group", {},
        h("button", { disabled: !state.code, onclick: () => copy(state.code, ui, link) },
          ui.copied ? "Copied" : "Copy as code"),
        h("button", { disabled: !state.json, onclick: () => download(state.json) }, "Save JSON"),
        h("button", { onclick: (event) => event.target.nextSibling.click() }, "Load JSON"),
        h("input", { type: "file", accept: ".json", hidden: true, onchange: (e) => upload(e.target, link) }))),
    ui.showPlan && h("div.nb-plan", {}, entriesView(state, link), state.code && h("pre", {}, state.code)));
}

function entriesView(state, link) {
  const add = (event) => {
    event.preventDefault();
    const [name, placement] = event.target.elements;
    link.send("_type", name.value.trim(), placement.value, false);
    event.target.reset();
  };
  const entry = ({ field: kind, key, text }) => h("li", {
    key: `${kind} ${key}`, class: state.error?.field === kind && state.error.key === key && "nb-faulty",
  },
    h("code", {}, key), h("code", {}, kind === "run" ? `runs on ${text}` : text),
    h("button", { "aria-label": `Remove ${key}`, onclick: () => link.send("_remove", kind, key) }, "×"));
  const input = (label, placeholder) => h("input", { type: "text", required: true, "aria-label": label, placeholder });
  return h("div", {},
    h("ul", {}, state.entries.map(entry)),
    h("form", { onsubmit: add, onkeydown: onEnter(({ currentTarget }) => currentTarget.requestSubmit()) },
      input("Name or glob", "name, glob or module:output"), input("Its placement", "placement"),
      h("button", { type: "submit" }, "Pin")),
    state.servers > 1 && h("div.nb-group", {},
      h("label", {}, "Balance blocks by ",
        optionMenu("ps_balance", "Block balance", ["bytes", "round_robin", "hash"], state, link)),
      optionField("ps_min_block", "smallest block", state, link)));
}

/** The clipboard is only there on secure pages; elsewhere, show the code to copy by hand. */
async function copy(code, ui, link) {
  try {
    await navigator.clipboard.writeText(code);
    ui.copied = true;
    setTimeout(() => {
      ui.copied = false;
      link.drawSoon();
    }, 1500);
    link.draw();
  } catch {
    ui.showPlan = true;
    link.draw();
    getSelection().selectAllChildren(link.root.querySelector(".nb-plan pre"));
  }
}

function download(json) {
  const href = URL.createObjectURL(new Blob([json], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: "plan.json" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}

async function upload(input, link) {
  const [file] = input.files;
  const enough = 4 * 2 ** 20 + 1; // for Python to read a plan, or to find it too large
  if (file) link.send("_upload", file.name, await file.slice(0, enough).arrayBuffer());
  input.value = "";
}
