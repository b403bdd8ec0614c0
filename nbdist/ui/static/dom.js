// A small virtual DOM. Patching in place keeps focus, open menus and half-typed text while the
// kernel sends updates. Strings only ever become text nodes, so a tensor's name is never markup.

const SVG = "http://www.w3.org/2000/svg";

/** Describe an element: h("button.primary", { onclick }, "Apply"). */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const all = [...classes, props?.class].filter(Boolean).join(" ");
  const kept = children.flat(Infinity).filter((c) => c !== null && c !== undefined && c !== false);
  return { tag, props: { ...props, class: all || null }, children: kept.filter((c) => c !== "") };
}

/** Make the children of `parent` match `nodes`. Those with a `key` keep their element. */
export function patch(parent, nodes) {
  const spare = new Map();
  for (const element of parent.childNodes) {
    if (!spare.has(element._identity)) spare.set(element._identity, []);
    spare.get(element._identity).push(element);
  }
  const elements = nodes.map((node) => {
    const identity = node.tag ? `${node.tag} ${node.props.key ?? ""}` : "#text";
    const element = spare.get(identity)?.shift() ?? create(parent, node);
    element._identity = identity;
    return element;
  });
  for (const unused of spare.values()) unused.forEach((element) => element.remove());
  elements.forEach((element, index) => {
    const there = parent.childNodes[index];
    if (there !== element) parent.insertBefore(element, there ?? null);
    update(element, nodes[index]);
  });
}

function create(parent, node) {
  if (!node.tag) return document.createTextNode("");
  const isSvg = node.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, node.tag) : document.createElement(node.tag);
}

function update(element, node) {
  if (!node.tag) {
    if (element.data !== String(node)) element.data = node;
    return;
  }
  const old = element._props ?? {};
  const { key, value, checked, ...props } = node.props;
  for (const name in { ...old, ...props }) {
    const now = props[name];
    if (name.startsWith("on")) element[name] = now ? (event) => void now(event) : null;
    else if (now === old[name]) continue;
    else if (now === null || now === undefined || now === false) element.removeAttribute(name);
    else element.setAttribute(name, now === true ? "" : now);
  }
  element._props = props;
  patch(element, node.children);
  if (checked !== undefined && checked !== element._checked) element.checked = checked;
  const typing = node.tag === "input" && element.matches(":focus") && value === element._value;
  if (value !== undefined && !typing && element.value !== String(value)) element.value = value;
  Object.assign(element, { _value: value, _checked: checked });
}

/** A labelled <select>. `options` are [value, text] pairs. */
export function menu(props, options, choose) {
  const onchange = (event) => choose(event.target.value);
  const items = options.map(([value, text]) => h("option", { value }, text));
  return h("select", { ...props, onchange }, items);
}

export function checkbox(text, checked, toggle, props = {}) {
  const onchange = (event) => toggle(event.target.checked);
  return h("label.nb-check", props, h("input", { type: "checkbox", checked, onchange }), text);
}

/** A text box that reports its text on Enter, or on losing focus after a change. */
export function field(props, commit) {
  const oninput = ({ target }) => (target._edited = true);
  const onchange = ({ target }) => {
    if (target._edited) commit(target.value.trim());
    target._edited = false;
  };
  const text = { type: "text", spellcheck: "false", autocomplete: "off" };
  return h("input", { ...text, ...props, oninput, onchange, onkeydown: onEnter(onchange) });
}

/** JupyterLab cancels what Enter would do in a text box inside a cell, so it is done by hand. */
export function onEnter(action) {
  return (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    action(event);
  };
}

export function legend(kinds, colours, extra = null) {
  const swatch = (kind) => h("i", { style: `background:${colours[kind]}` });
  return h("div.nb-legend", {}, kinds.map((kind) => h("span", {}, swatch(kind), kind)), extra);
}
