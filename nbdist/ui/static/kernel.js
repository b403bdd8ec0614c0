// A view's line to its Python object.
import { h, patch } from "./dom.js";

const PATIENCE_MS = 1500;

/**
 * Draw `view(link)` into `el` now and whenever the model changes; returns the clean-up.
 * `link.send(event, ...args)` calls Python. `link.held` says that an event is still unheard.
 */
export function mount(model, el, className, view) {
  const root = document.createElement("div");
  root.className = `nb-widget ${className}`;
  root.dataset.lmSuppressShortcuts = "true"; // or Jupyter would take the keys as cell commands
  el.append(root);

  const id = Math.random().toString(36).slice(2);
  const unheard = new Map();
  let count = 0;
  let frame = null;
  const link = {
    root,
    held: false,
    working: null,
    get waiting() {
      return unheard.size > 0;
    },
    draw() {
      cancelAnimationFrame(frame);
      frame = null;
      patch(root, h("div", {}, view(link)).children);
    },
    drawSoon() {
      frame ??= requestAnimationFrame(link.draw);
    },
    tell(event, ...args) {
      model.send({ event, args });
    },
    send(event, ...args) {
      const ticket = `${id}.${count++}`;
      const buffers = args.filter((arg) => arg instanceof ArrayBuffer);
      const timer = setTimeout(() => {
        link.held = !link.working;
        link.drawSoon();
      }, PATIENCE_MS);
      unheard.set(ticket, timer);
      model.send({ id: ticket, event, args: args.filter((a) => !buffers.includes(a)) }, undefined, buffers);
    },
    set(name, value) {
      model.set(name, value);
      model.save_changes();
      link.send("ping");
    },
  };

  function onMessage(message) {
    if (unheard.has(message.heard)) {
      clearTimeout(unheard.get(message.heard));
      unheard.delete(message.heard);
      link.held = false;
      link.working = message.event;
    } else if (message.done) {
      link.working = null;
    }
    link.drawSoon();
  }

  const resizes = new ResizeObserver(link.drawSoon);
  resizes.observe(root);
  model.on("change", link.drawSoon);
  model.on("msg:custom", onMessage);
  link.tell("shown", id);
  link.draw();
  return () => {
    resizes.disconnect();
    cancelAnimationFrame(frame);
    unheard.forEach(clearTimeout);
    model.off("change", link.drawSoon);
    model.off("msg:custom", onMessage);
    link.tell("removed", id);
  };
}

/** What to do when the kernel is too busy to hear the widget. */
export function heldNotice(link) {
  return link.held && h("div.nb-note.nb-held", { key: "held", role: "status" },
    "A running cell is holding up this widget's events, which will run when it ends. Train in ",
    h("code", {}, "%%distributed --background"), " to keep the notebook free.");
}

export function statusPill({ tone, text }) {
  return h(`span.nb-status.nb-${tone}`, { role: "status" }, tone === "offline" ? "not connected" : text);
}
