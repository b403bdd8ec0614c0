"""Real JupyterLab on loopback, driven through Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
from jupyter_client import BlockingKernelClient
from playwright.sync_api import expect, sync_playwright

import nbdist

TIMEOUT = 120
expect.set_options(timeout=TIMEOUT * 1000)

SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false"},
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}


def chromium():
    """The browser on PATH, or None to use Playwright's own."""
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


def until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}."
        time.sleep(0.1)
    return value


class Lab:
    """One server, one browser page and one notebook, all kept under ``folder``."""

    def __init__(self, folder, cells, scale=1):
        self.folder, self._cells, self._scale = Path(folder), cells, scale
        self._token = secrets.token_hex(16)
        self._server = self._playwright = self._client = None
        self.errors = []
        self.requests = []

    def __enter__(self):
        try:
            self._start_server()
            self._playwright = sync_playwright().start()
            browser = self._playwright.chromium.launch(executable_path=chromium())
            self.context = browser.new_context(
                viewport={"width": 1400, "height": 1300},
                device_scale_factor=self._scale,
                permissions=["clipboard-read", "clipboard-write"],
            )
            self.context.set_default_timeout(TIMEOUT * 1000)
            self.context.on("request", lambda request: self.requests.append(request.url))
            self.page = self.context.new_page()
            self.page.on("pageerror", lambda error: self.errors.append(error.stack))
            self.page.on("console", self._note_error)
            self.url = until(self._server_url, "the server")
            self.open("doc/tree")
            self._connect()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        if self._client:
            self._client.stop_channels()
        if self._playwright:
            self._playwright.stop()
        if self._server:
            self._server.terminate()
            try:
                self._server.wait(TIMEOUT)
            finally:
                self._server.kill()

    def open(self, interface):
        """Open the notebook: in JupyterLab with "doc/tree", in Notebook 7 with "notebooks"."""
        self.page.goto(f"{self.url}{interface}/demo.ipynb?token={self._token}")
        self.wait_for_kernel()

    def wait_for_kernel(self):
        self.page.wait_for_function("""() =>
            window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel
                ?.connectionStatus === "connected" && !document.querySelector("#jupyterlab-splash")
        """)
        self.page.evaluate("() => jupyterapp.shell.collapseLeft?.()")

    def command(self, name, **args):
        self.page.evaluate(
            "async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, args]
        )

    def run_cell(self, index, wait=True, shows_traceback=False):
        """Run one of the notebook's cells as a user does; returns its element."""
        self.page.evaluate(
            """async ([index, wait]) => {
                jupyterapp.shell.currentWidget.content.activeCellIndex = index;
                const running = jupyterapp.commands.execute("notebook:run-cell");
                if (wait) await running;
            }""",
            [index, wait],
        )
        cell = self.page.locator(".jp-CodeCell").nth(index)
        failures = cell.locator(".jp-OutputArea-output", has_text="Traceback (most recent call")
        assert shows_traceback or not failures.count(), failures.inner_text()
        return cell

    def kernel(self, script):
        """Evaluate JavaScript in which ``context`` is the notebook's session context."""
        return self.page.evaluate(
            "async () => { const context = jupyterapp.shell.currentWidget.sessionContext; "
            f"{script} }}"
        )

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {name}"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def run(self, code, expression="None"):
        """Run code in the notebook's kernel, behind the page; returns a literal's value."""
        content = self._client.execute(
            code, silent=True, user_expressions={"value": f"repr({expression})"}, reply=True,
            timeout=TIMEOUT,
        )["content"]  # fmt: skip
        answer = content["user_expressions"]["value"] if content["status"] == "ok" else content
        assert answer["status"] == "ok", "\n".join(answer["traceback"])
        return eval(eval(answer["data"]["text/plain"], {}), {})

    def value(self, expression):
        return self.run("", expression)

    def saved_outputs(self, index):
        self.command("docmanager:save")
        return nbformat.read(self.folder / "work" / "demo.ipynb", 4).cells[index].outputs

    def _note_error(self, message):
        if message.type == "error":
            self.errors.append(f"{message.text} at {message.location['url']}")

    def _start_server(self):
        work, settings = self.folder / "work", self.folder / "config" / "lab" / "user-settings"
        work.mkdir()
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, self._cells)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, work / "demo.ipynb")
        for plugin, values in SETTINGS.items():
            path = settings / f"{plugin.replace(':', '/')}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        env = os.environ | {
            "JUPYTER_TOKEN": self._token,
            "JUPYTER_CONFIG_DIR": str(self.folder / "config"),
            "JUPYTER_DATA_DIR": str(self.folder / "data"),
            "JUPYTER_RUNTIME_DIR": str(self.folder / "runtime"),
            "IPYTHONDIR": str(self.folder / "ipython"),
            "PYTHONPATH": str(Path(nbdist.__file__).parents[1]),
        }
        command = [
            sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1",
            "--port=0", f"--ServerApp.root_dir={work}", "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True", "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LabApp.extension_manager=readonly",
        ]  # fmt: skip
        with open(self.folder / "server.log", "w") as log:
            self._server = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def _server_url(self):
        assert self._server.poll() is None, (self.folder / "server.log").read_text()
        for path in (self.folder / "runtime").glob("jpserver-*.json"):
            if (text := path.read_text()).rstrip().endswith("}"):
                return f"http://127.0.0.1:{json.loads(text)['port']}/"

    def _connect(self):
        kernel = self.page.evaluate(
            "jupyterapp.shell.currentWidget.sessionContext.session.kernel.id"
        )
        self._client = BlockingKernelClient()
        self._client.load_connection_file(str(self.folder / "runtime" / f"kernel-{kernel}.json"))
        self._client.start_channels(iopub=False, stdin=False, hb=False, control=False)


def drag(page, source, target):
    """Drag with the mouse, as a hand would."""
    source.hover()
    page.mouse.down()
    box = target.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=4)
    page.mouse.up()


def row(editor, name):
    return editor.locator(f".nb-row[data-id={json.dumps(name)}]")


def clipped(widget):
    """The text of each element that is cut off, or that sticks out of the widget."""
    return widget.evaluate("""(root) => {
        const edge = root.getBoundingClientRect();
        return [...root.querySelectorAll("span, b, button, h4, p, label, text")].filter((el) => {
            const box = el.getBoundingClientRect();
            const overflow = el instanceof HTMLElement && el.scrollWidth - el.clientWidth;
            const outside = box.left < edge.left || box.right > edge.right;
            return box.width && el.textContent && (overflow > 2 || outside);
        }).map((el) => el.textContent).concat(
            [...root.querySelectorAll(".nb-place select")].filter((menu) => {
                const alone = menu.cloneNode();  // as wide as its one option needs
                alone.append(menu.options[0].cloneNode(true));
                alone.style.cssText = "position:absolute;width:auto";
                menu.after(alone);
                const needed = alone.offsetWidth;
                alone.remove();
                return needed > menu.offsetWidth;
            }).map((menu) => menu.options[0].text));
    }""")
