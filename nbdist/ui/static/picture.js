// The output below a widget holds its picture, for wherever the widget does not run.

const WIDGET = "application/vnd.jupyter.widget-view+json";
const RETRY_MS = 30_000;

/** A style that hides the picture for as long as it is in the page. */
export function hidePicture(model) {
  const picture = `.nb-picture-${model.get("comm_id")}`;
  const textContent = `${picture}, .jp-OutputArea-child:has(${picture}) { display: none !important; }`;
  return Object.assign(document.createElement("style"), { textContent });
}

/** The outputs of JupyterLab's notebook, as [list, index, data]. Other hosts give none. */
function* outputsOf(model) {
  for (const { outputs } of model.widget_manager?.context?.model?.cells ?? []) {
    for (let index = 0; index < (outputs?.length ?? 0); index += 1) yield [outputs, index, outputs.get(index).data];
  }
}

/** After a reload, JupyterLab no longer knows which output the kernel's updates are meant for. */
export function storePicture(model, data) {
  const mark = `nb-picture-${model.get("comm_id")}`;
  for (const [outputs, index, { "text/html": html }] of outputsOf(model)) {
    if (html !== data["text/html"] && String(html).includes(mark)) {
      outputs.set(index, { output_type: "display_data", data, metadata: {} });
    }
  }
}

/** A busy page that is reloading can give up on a model just as it arrives. Have it look again. */
export function initialize({ model }) {
  const id = model.get("comm_id");
  const retry = setInterval(() => {
    const above = document.querySelectorAll(`.jp-OutputArea-child:has(+ .jp-OutputArea-child .nb-picture-${id})`);
    if (![...above].some((output) => output.textContent.endsWith("model not found"))) return;
    for (const [outputs, index, data] of outputsOf(model)) {
      if (data[WIDGET]?.model_id === id) outputs.set(index, outputs.get(index).toJSON());
    }
  }, 1000);
  setTimeout(() => clearInterval(retry), RETRY_MS);
  return () => clearInterval(retry);
}
