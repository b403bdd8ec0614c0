// A view's line to its Python object.
import { h, patch } from "./dom.js";
import { hidePicture, storePicture } from "./picture.js";

const PATIENCE_MS = 1500;
const SILENCE_MS = 8000; // the kernel sends a heartbeat each second
const RENEWAL_MS = 60_000;

/**
 * Draw `view(link)` into `el` now and whenever the model changes; returns the clean-up.
 * `link.send(event, ...args)` calls Python. `link.health` is "ok", "held" while a running cell holds
 * up an event, "silent" while nothing arrives from the kernel, or "disconnected" for good.
 */
export function mount(model, el, className, view) {
  const root = document.createElement("div");
  root.className = `nb-widget ${className}`;
  root.dataset.lmSuppressShortcuts = "true"; // or Jupyter would take the keys as cell commands
  el.append(root, hidePicture(model));

  const id = Math.random().toString(36).slice(2);
  const unheard = new Map(); // when each event was sent
  let count = 0;
  let frame = null;
  let backbone = null; // the whole model, which knows of its comm
  let [heardAt, renewedAt, broken] = [performance.now(), performance.now(), false];
  const comm = () => backbone?.comm?.jsServicesComm;

  function post(content, buffers) {
    try {
      model.send(content, undefined, buffers);
    } catch {
      broken = true;
      checkHealth();
    }
  }

  const link = {
    root,
    health: "ok",
    working: null,
    context: {}, // what the view shows, which goes with each event
    get waiting() {
      return unheard.size > 0;
    },
    draw() {
      cancelAnimationFrame(frame);
      frame = null;
      root.dataset.health = link.health;
      try {
        patch(root, h("div", {}, view(link)).children);
      } catch (error) {
        console.error(error);
        patch(root, [h("div.nb-error", { role: "alert" }, `This widget failed to draw. ${error}`)]);
      }
    },
    drawSoon() {
      frame ??= requestAnimationFrame(link.draw);
    },
    send(event, ...args) {
      const ticket = `${id}.${count++}`;
      const buffers = args.filter((arg) => arg instanceof ArrayBuffer);
      unheard.set(ticket, performance.now());
      post({ ...link.context, id: ticket, event, args: args.filter((a) => !buffers.includes(a)) }, buffers);
    },
    set(name, value) {
      link.send("set", name, value);
    },
  };
  const tell = (event) => post({ event, args: [id] });

  function health(now) {
    if (broken || backbone?.comm_live === false || comm()?.isDisposed) return "disconnected";
    if (now - heardAt > SILENCE_MS) return "silent";
    // Only a kernel that has spoken since, and has no subshell to listen on, can be blamed on a cell.
    const [sentAt] = unheard.values();
    return heardAt - sentAt > PATIENCE_MS && !link.working && !comm()?.subshellId ? "held" : "ok";
  }

  function checkHealth() {
    const [was, now] = [link.health, performance.now()];
    link.health = health(now);
    if (link.health !== was) link.drawSoon();
    if (link.health === "silent" && was !== "silent") tell("shown");
    if (link.health === "ok" && now - renewedAt > RENEWAL_MS) {
      renewedAt = now;
      tell("renewed");
    }
  }

  function onMessage(message) {
    if (message.heartbeat) heardAt = performance.now(); // an answer does not show that polling goes on
    if (message.picture) storePicture(model, message.picture);
    if (unheard.delete(message.heard)) link.working = message.event;
    if (message.done) link.working = null;
    checkHealth();
    if (!message.heartbeat) link.drawSoon();
  }

  function onChange() {
    heardAt = performance.now();
    link.drawSoon();
  }

  /** In JupyterLab, send this widget's events to a subshell, which hears them while a cell runs. */
  async function connect() {
    backbone = await model.widget_manager?.get_model(model.get("comm_id"));
    checkHealth();
    if (comm()?.commsOverSubshells === "disabled") {
      comm().commsOverSubshells = "perCommTarget";
      await new Promise(setTimeout); // the setter makes a new promise
    }
    await comm()?.subshellStarted;
    if (comm()?.subshellId && root.isConnected) tell("shown");
  }

  const resizes = new ResizeObserver(link.drawSoon);
  const watch = setInterval(checkHealth, 500);
  resizes.observe(root);
  model.on("change", onChange);
  model.on("msg:custom", onMessage);
  tell("shown");
  link.draw();
  connect().catch(console.warn);
  return () => {
    resizes.disconnect();
    clearInterval(watch);
    model.off("change", onChange);
    model.off("msg:custom", onMessage);
    tell("removed");
    cancelAnimationFrame(frame);
  };
}

/** What stands between the widget and the truth, and the background cells that have failed. */
export function alertsView(model, status, link) {
  const alert = (kind, key, ...text) => h(`div.${kind}`, { key, role: "alert" }, text);
  if (link.health === "disconnected") {
    return alert("nb-error", "lost", "Disconnected: the kernel has restarted or shut down, so this is out of date. ",
      "Run the cell again.");
  }
  return [
    link.health === "silent" && alert("nb-note.nb-silent", "silent",
      "Nothing is arriving from the kernel, so this may be out of date. If it has restarted, run the cell again."),
    link.health === "held" && alert("nb-note.nb-held", "held",
      "A running cell is holding up this widget's events, which will run when it ends. Train in ",
      h("code", {}, "%%distributed --background"), " to keep the notebook free."),
    status.tone === "offline" && alert("nb-error", "offline", status.text),
    Object.entries(model.get("faults")).map(([key, text]) => alert("nb-error", key, text)),
    model.get("failures").map((text) => alert("nb-error.nb-failure", text, text)),
  ];
}

export function statusPill(model, { tone, text }, link) {
  const pill = (kind, words) => h(`span.nb-status.nb-${kind}`, { role: "status" }, words);
  if (link.health === "disconnected") return pill("offline", "disconnected");
  if (link.health === "silent" || model.get("faults").Updating) return pill("waiting", "out of date");
  if (tone === "idle" && model.get("failures").length) return pill("offline", "failed");
  return pill(tone, tone === "offline" ? "not connected" : text);
}
