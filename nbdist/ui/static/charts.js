// The traffic view's charts.
import { h } from "./dom.js";

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const HEIGHT = 150;
const MARGIN = { left: 58, right: 14, top: 8, bottom: 32 };
const MOST_LABELLED = 8;

function unitOf(size) {
  let power = 0;
  while (power < UNITS.length - 1 && size >= 999.5 * 1024 ** power) power += 1;
  return power;
}

export function bytes(size, power = unitOf(size)) {
  return `${number(size / 1024 ** power)} ${UNITS[power]}`;
}

export function number(value, digits = 3) {
  const extreme = value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e6);
  return extreme ? value.toExponential(digits - 2) : String(Number(value.toPrecision(digits)));
}

/** Round numbers from `low` to `high`, about `count` of them. */
export function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

/**
 * `series` are { x, y, colour, name, faults }. `faults` are the runs of values that are not finite,
 * as [first step, last step, text], and `marks` the plan edits, as [step, text].
 */
export function lineChart({ series, marks, width, span, isBytes, title }) {
  const values = series.flatMap(({ y }) => y).filter((value) => value !== null);
  const faults = series.flatMap((one) => one.faults ?? []);
  if (!values.length && !faults.length) return h("p.nb-empty", {}, "Nothing yet.");
  const low = Math.min(0, ...values);
  const high = Math.max(...values) * 1.05 > low ? Math.max(0, ...values) * 1.05 : low + 1;
  const [first, last] = span;
  const [right, floor] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const across = (x) => MARGIN.left + ((right - MARGIN.left) * (x - first)) / (last - first);
  const down = (y) => floor - ((floor - MARGIN.top) * (y - low)) / (high - low);
  const power = isBytes ? unitOf(high) : 0;
  const path = ({ x, y }) => y.map((value, i) => {
    const start = i === 0 || y[i - 1] === null;
    const point = `${across(x[i]).toFixed(1)},${down(value).toFixed(1)}`;
    return value === null ? "" : start ? `M${point}h0` : `L${point}`;
  }).join("");
  return h("svg", { width, height: HEIGHT, role: "img", "aria-label": title },
    ticks(low / 1024 ** power, high / 1024 ** power, 4).map((tick) => {
      const y = down(tick * 1024 ** power);
      return [
        h("line.nb-grid", { x1: MARGIN.left, x2: right, y1: y, y2: y }),
        h("text", { x: MARGIN.left - 6, y: y + 3.5, "text-anchor": "end" },
          isBytes ? bytes(tick * 1024 ** power, power) : number(tick)),
      ];
    }),
    ticks(first, last, (right - MARGIN.left) / 55, 1).map((tick) =>
      h("text", { x: across(tick), y: floor + 14, "text-anchor": "middle" },
        tick >= 1e4 ? `${tick / 1e3}k` : String(tick))),
    h("text", { x: (MARGIN.left + right) / 2, y: HEIGHT - 4, "text-anchor": "middle" }, "step"),
    marks.filter(([step]) => first <= step && step <= last).map(([step, text]) =>
      h("line.nb-mark", { x1: across(step), x2: across(step), y1: MARGIN.top, y2: floor },
        h("title", {}, `step ${step}: ${text}`))),
    series.map((one) => h("path.nb-curve", { d: path(one), stroke: one.colour }, h("title", {}, one.name))),
    faults.map(([from, to, text], index) => {
      const x = across(from);
      return h("g.nb-not-finite", {},
        h("rect", { x: x - 1, y: MARGIN.top, width: across(to) - x + 2, height: floor - MARGIN.top }),
        index === faults.findIndex((fault) => fault[2] === text) && h("text", { x: x + (x > right - 34 ? -4 : 4), y: MARGIN.top + 10, "text-anchor": x > right - 34 ? "end" : "start" }, text),
        h("title", {}, `${text} at ${from === to ? `step ${from}` : `steps ${from} to ${to}`}`));
    }));
}

/** `rows` are [trainer, seconds by part]. */
export function timeBars(rows, colours) {
  const sum = (parts) => Object.values(parts).reduce((a, b) => a + b, 0);
  const most = Math.max(1e-9, ...rows.map(([, parts]) => sum(parts)));
  const ms = (seconds) => `${number(1e3 * seconds)} ms`;
  return h("div.nb-bars.nb-times", {}, rows.map(([trainer, parts]) => h("div", { key: trainer },
    h("b", {}, trainer),
    h("span.nb-bar", {}, Object.entries(parts).map(([part, seconds]) => h("i", {
      title: `${part}: ${ms(seconds)}`, style: `width:${(100 * seconds) / most}%;background:${colours[part]}`,
    }))),
    h("span.nb-amount", {}, ms(sum(parts))),
    h("span.nb-amount.nb-faint", {}, `${Math.round((100 * parts.wait) / (sum(parts) || 1))}% waiting`))));
}

export function deviceBars({ devices, sent, received }, colours) {
  const sum = (sizes) => Object.values(sizes).reduce((a, b) => a + b, 0);
  const most = Math.max(1, ...sent.map(sum), ...received.map(sum));
  const bar = (word, sizes) => [
    h("span.nb-faint", {}, word),
    h("span.nb-bar", {}, Object.keys(colours).filter((kind) => sizes[kind]).map((kind) => h("i", {
      title: `${kind}: ${bytes(sizes[kind])}`,
      style: `width:${(100 * sizes[kind]) / most}%;background:${colours[kind]}`,
    }))),
    h("span.nb-amount", {}, bytes(sum(sizes))),
  ];
  return h("div.nb-bars", {}, devices.map((device, i) =>
    h("div", { key: device }, h("b", {}, device), bar("sent", sent[i]), bar("received", received[i]))));
}

export function deviceMatrix({ devices, matrix }) {
  const most = Math.max(1, ...matrix.map((line) => Math.max(...line)));
  const roomy = devices.length <= MOST_LABELLED;
  const workers = devices.map((device) => device.split("/")[0]);
  const names = new Set(workers).size === devices.length ? workers : devices;
  const every = Math.ceil(devices.length / MOST_LABELLED);
  const label = (name, i) => (i % every === 0 ? name : "");
  const cell = (size, i, j) => h("span.nb-cell", {
    title: `${devices[i]} → ${devices[j]}: ${bytes(size)}`, class: size / most > 0.6 && "nb-deep",
    style: size > 0 && `background:color-mix(in srgb, #4b4fb5 ${10 + (90 * size) / most}%, transparent)`,
  }, roomy && size > 0 && bytes(size));
  return h("div.nb-matrix", { class: !roomy && "nb-dense", style: `--count:${devices.length}` },
    h("span.nb-faint", {}, "from ╲ to"),
    names.map((name, j) => h("span.nb-to", {}, label(name, j))),
    matrix.map((line, i) => [h("span.nb-from", {}, label(names[i], i)), line.map((size, j) => cell(size, i, j))]),
    !roomy && h("p.nb-faint", {}, `The darkest is ${bytes(most)}.`));
}
